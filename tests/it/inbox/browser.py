"""An operator's night, in Chromium. `page.rs` supplies the dead jobs, a worker and the server."""

import shutil
import sys

from playwright.sync_api import Page, expect, sync_playwright

PATIENCE_MS = 60_000
MARKUP = "</textarea><img src=x><b>bold</b>"


def click(page: Page, label: str) -> None:
    link = page.get_by_role("link", name=label, exact=True)
    link.or_(page.get_by_role("button", name=label, exact=True)).click()


def log_in(page: Page, token: str) -> None:
    page.get_by_label("Token").fill("a wrong guess")
    click(page, "Log in")
    expect(page.get_by_text("That is not the token.")).to_be_visible()
    page.get_by_label("Token").fill(token)
    click(page, "Log in")


def retry_the_outage(page: Page) -> None:
    expect(page.get_by_role("link", name="Dead jobs")).to_contain_text("47")
    click(page, "HTTP status 503")
    expect(page.get_by_role("link", name="Retry all matching")).to_be_visible()
    keys = page.locator("td.key").all_inner_texts()
    click(page, "Older")
    expect(page.get_by_role("link", name="Newest")).to_be_visible()
    keys += page.locator("td.key").all_inner_texts()
    assert sorted(keys) == [f"order-{number:03}" for number in range(45)], keys

    click(page, "Retry all matching")
    page.get_by_label("Jobs a second").fill("15")
    click(page, "Retry 45 jobs")
    expect(page.get_by_role("progressbar")).to_be_visible()
    expect(page.get_by_text("Retried 45 jobs.")).to_be_visible()


def mend_the_payload(page: Page) -> None:
    click(page, "Jobs")
    page.get_by_label("Error contains").fill("amount_cents")
    click(page, "Filter")
    expect(page.locator("td.clipped")).to_contain_text(MARKUP)
    page.locator("td.key a").click()
    expect(page.locator("pre")).to_contain_text(MARKUP)
    expect(page.locator("main img, main b")).to_have_count(0)
    page.get_by_text("Correct the payload").click()
    page.get_by_label("Corrected payload").fill('{"order_id": "mended",\n"amount_cents": 5}')
    click(page, "Save, then retry")
    click(page, "Retry 1 job")
    expect(page.get_by_text("Retried 1 job.")).to_be_visible()


def delete_the_junk(page: Page) -> None:
    click(page, "Jobs")
    page.get_by_role("checkbox").check()
    click(page, "Delete selected")
    click(page, "Delete 1 job")
    expect(page.get_by_text("Deleted 1 job.")).to_be_visible()


def see_the_jobs_finish(page: Page) -> None:
    click(page, "Back to the overview")
    for tile in ["Dead jobs", "Retried, not yet started", "In the queues"]:
        expect(page.get_by_role("link", name=tile).locator("b")).to_have_text("0")
    click(page, "Look up")
    for label, value in [("App", "payments"), ("Job", "charge"), ("Key", "order-044")]:
        page.get_by_label(label, exact=True).fill(value)
    page.get_by_role("button", name="Look up").click()
    expect(page.locator(".heading .badge")).to_have_text("done")


def main(url: str, token: str) -> None:
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(PATIENCE_MS)
        requested: list[str] = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(url)
        log_in(page, token)
        retry_the_outage(page)
        mend_the_payload(page)
        delete_the_junk(page)
        see_the_jobs_finish(page)
        assert all(address.startswith(url) for address in requested), requested


if __name__ == "__main__":
    main(*sys.argv[1:])
