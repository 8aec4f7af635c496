use std::io::Write;

use serde_json::json;
use tempfile::NamedTempFile;

use super::{run_jobs, sorted};
use crate::support::{Fault, Stack};

fn file(text: &str) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    file
}

fn numbered(count: u32) -> String {
    (1..=count).map(|number| format!("{{\"id\": {number}}}\n")).collect()
}

#[tokio::test]
async fn an_argument_is_sent_with_its_options() {
    let stack = Stack::standard().await;
    let send = stack.cli(&["send", "{\n  \"id\": 1\n}", "--job", "refund", "--key", "k-1"]);
    let send = send.args(&["--group", "eu", "--attribute", "tenant=a=b", "--delay", "1s"]);

    assert_eq!(send.succeed().await.stdout, format!("sent 1 job to {}\n", stack.queue));

    let job = run_jobs(&stack, 1).await.remove(0);
    assert_eq!(job["payload"], json!({ "id": 1 }));
    let options = ["job", "key", "group", "tenant"].map(|name| &job[name]);
    assert_eq!(options, ["refund", "k-1", "eu", "a=b"]);
}

#[tokio::test]
async fn a_file_saved_on_windows_is_sent_like_a_clean_one() {
    let stack = Stack::standard().await;
    let untidy = file("\u{FEFF}{\"id\": 1}\r\n\r\n  \r\n{\"id\": 2}\r\n\r\n{\"id\": 3}");

    stack.cli(&["send", "--file", untidy.path().to_str().unwrap()]).succeed().await;

    let messages = stack.receive(&stack.queue_url, 3).await;
    let mut bodies: Vec<_> = messages.into_iter().filter_map(|message| message.body).collect();
    bodies.sort();
    assert_eq!(bodies, numbered(3).lines().collect::<Vec<_>>());
}

#[tokio::test]
async fn standard_input_sent_twice_runs_once_when_a_field_gives_the_keys() {
    let stack = Stack::standard().await;

    for _ in 0..2 {
        stack.cli(&["send", "--key-field", "id"]).stdin(numbered(3)).succeed().await;
    }

    assert_eq!(sorted(&run_jobs(&stack, 3).await, "/key"), ["1", "2", "3"]);
}

#[tokio::test]
async fn a_fifo_queue_gets_the_lines_in_their_order() {
    let stack = Stack::fifo().await;
    let line = |id| format!("{}\n", json!({ "id": id, "customer": { "name": "acme" } }));

    let send = stack.cli(&["send", "--group-field", "customer.name"]);
    send.stdin((0..15).map(line).collect::<String>()).succeed().await;

    for (position, job) in run_jobs(&stack, 15).await.iter().enumerate() {
        assert_eq!((&job["payload"]["id"], &job["group"]), (&json!(position), &json!("acme")));
    }
}

#[tokio::test]
async fn the_line_at_fault_is_named_and_nothing_is_sent() {
    let stack = Stack::standard().await;
    let too_long = format!("\"{}\"", "x".repeat(2 << 20));
    let cases: [(&[u8], &[&str], &str); 6] = [
        (b"{\"id\": 3,}", &[], "line 4: not JSON"),
        (b"{\"id\": 3} {\"id\": 4}", &[], "line 4: not JSON"),
        (b"\"caf\xE9\"", &[], "line 4 is not UTF-8"),
        (too_long.as_bytes(), &[], "line 4 is over the limit of 1048576 bytes"),
        (b"{\"ID\": 3}", &["--key-field", "id"], "line 4: field `id` is missing"),
        (b"{\"id\": 3}", &["--key", "same"], "use --key-field"),
    ];

    for (line, options, complaint) in cases {
        let input = [numbered(2).as_bytes(), b"\n", line].concat();
        let sent = stack.cli(&["send"]).args(options).stdin(input).run().await;
        assert!(sent.code == Some(1) && sent.stderr.contains(complaint), "{complaint}: {sent:?}");
    }
    assert_eq!(stack.depth().await, 0);
}

#[tokio::test]
async fn a_failure_part_way_says_which_lines_were_sent() {
    let stack = Stack::standard().await;
    let proxy = stack.proxy().await;
    proxy.script(|call| call.mentions(r#"{\"id\": 405}"#).then_some(Fault::Deny));

    let sent = stack.cli(&["send"]).stdin(numbered(900)).through(&proxy).run().await;

    assert_eq!(sent.code, Some(1));
    for report in ["line 401: ", "line 410: ", "sent 790 of 900 jobs: all up to line 800"] {
        assert!(sent.stderr.contains(report), "{}", sent.stderr);
    }
    assert_eq!(stack.depth().await, 790);
}
