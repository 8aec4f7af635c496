"""Usage: localstack/run [COMMAND [ARGUMENT...]]

Starts LocalStack, dynoxide and ministack on free loopback ports, runs COMMAND against them,
stops them and exits with COMMAND's status. Without COMMAND, prints the environment to use and
stays up until interrupted.

The first run installs them under ${XDG_CACHE_HOME:-~/.cache}/steadfast. That needs cargo and
Python 3.13, and takes a few minutes.
"""

from __future__ import annotations

import http.client
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import install
from install import SetupError

HERE = Path(__file__).resolve().parent
HOST = "127.0.0.1"
START_TIMEOUT_SECONDS = 180
LOG_TAIL_LINES = 30
STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)

# Nothing in here can lead a client to a real account.
DUMMY_ACCOUNT = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_REGION": "us-east-1",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}

# Kills the service's process group when its stdin closes, which happens even if we get SIGKILL.
LIFELINE = 'exec 3<&0; (read -r _ <&3; kill -s KILL 0) & exec "$@" </dev/null 3<&-'


@dataclass(frozen=True)
class Service:
    name: str
    port: int
    api: str
    probe_action: str
    command: list[str | Path]
    settings: dict[str, str]

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def answers(self) -> bool:
        """Makes a real call: a health endpoint answers before the API has loaded."""
        headers = {
            "Authorization": "AWS4-HMAC-SHA256 "
            f"Credential=test/20260101/us-east-1/{self.api}/aws4_request, "
            "SignedHeaders=host, Signature=0",
            "Content-Type": "application/x-amz-json-1.0",
            "X-Amz-Date": "20260101T000000Z",
            "X-Amz-Target": self.probe_action,
        }
        try:
            with closing(http.client.HTTPConnection(HOST, self.port, timeout=10)) as connection:
                connection.request("POST", "/", "{}", headers)
                return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


@dataclass(frozen=True)
class Running:
    service: Service
    process: subprocess.Popen[bytes]
    log: Path

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not self.service.answers():
            self.check_alive()
            if time.monotonic() > deadline:
                raise self._failure(f"did not answer within {START_TIMEOUT_SECONDS} s")
            time.sleep(0.1)

    def check_alive(self) -> None:
        if self.process.poll() is not None:
            raise self._failure(f"exited with status {self.process.returncode}")

    def _failure(self, what: str) -> SetupError:
        tail = self.log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]
        return SetupError("\n    ".join([f"{self.service.name} {what}. Its log ends:", *tail]))


def dynoxide_service(programs: Path) -> Service:
    port = reserve_port()
    command: list[str | Path] = [programs / "dynoxide", "--host", HOST, "--port", str(port)]
    return Service("dynoxide", port, "dynamodb", "DynamoDB_20120810.ListTables", command, {})


def localstack_service(programs: Path, scratch: Path, dynamodb_port: int) -> Service:
    port = reserve_port()
    settings = {
        # Given a plain 127.0.0.1, LocalStack binds every interface.
        "GATEWAY_LISTEN": f"[::ffff:{HOST}]:{port}",
        "LOCALSTACK_HOST": f"{HOST}:{port}",
        # Each is loaded on first use.
        "SERVICES": "cloudformation,cloudwatch,dynamodb,events,iam,logs,s3,scheduler,sns,sqs,sts",
        "DYNAMODB_LOCAL_PORT": str(dynamodb_port),
        "SQS_ENDPOINT_STRATEGY": "path",
        "SQS_DISABLE_CLOUDWATCH_METRICS": "1",
        "FILESYSTEM_ROOT": str(scratch / "localstack"),
        "CONFIG_DIR": str(scratch / "localstack"),
        # The rest keep it from calling out, serving DNS or using a Docker engine.
        "DISABLE_EVENTS": "1",
        "SKIP_SSL_CERT_DOWNLOAD": "1",
        "DNS_ADDRESS": "0",
        "OVERRIDE_IN_DOCKER": "0",
        "DOCKER_BRIDGE_IP": HOST,
        "DOCKER_HOST": f"unix://{scratch}/no-docker.sock",
    }
    command: list[str | Path] = [programs / "python", HERE / "launch.py"]
    return Service("localstack", port, "sqs", "AmazonSQS.ListQueues", command, settings)


def ministack_service(programs: Path, scratch: Path) -> Service:
    port = reserve_port()
    settings = {
        "BIND_HOST": HOST,
        "MINISTACK_HOST": HOST,
        "GATEWAY_PORT": str(port),
        "S3_DATA_DIR": str(scratch / "ministack/s3"),
        # These would open ports of their own.
        "SFTP_ENABLED": "0",
        "IOT_MTLS_ENABLED": "0",
    }
    command: list[str | Path] = [programs / "ministack"]
    return Service("ministack", port, "sqs", "AmazonSQS.ListQueues", command, settings)


def reserve_port() -> int:
    """Leaves a free port in TIME_WAIT, so no other run is handed it before the service binds."""
    with socket.create_server((HOST, 0)) as listener:
        port: int = listener.getsockname()[1]
        with socket.create_connection((HOST, port)):
            listener.accept()[0].close()
    return port


@contextmanager
def started(service: Service, scratch: Path) -> Iterator[Running]:
    home = scratch / service.name
    home.mkdir()
    log = scratch / f"{service.name}.log"
    # Not inherited: the emulators obey names as common as DEBUG and PERSISTENCE.
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(home)}
    with log.open("wb") as output:
        process = subprocess.Popen(
            ["sh", "-c", LIFELINE, "sh", *service.command],
            cwd=home,
            env={**environment, "PYTHONUNBUFFERED": "1", **DUMMY_ACCOUNT, **service.settings},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            # Out of Ctrl-C's reach, so that the command can still use it while shutting down.
            start_new_session=True,
        )
    # Leaving the block closes the lifeline and waits. There is no state worth a graceful stop.
    with process:
        yield Running(service, process, log)


def client_tools(programs: Path, scratch: Path) -> Path:
    """Links the clients alone: the whole of `programs` would shadow the user's Python."""
    tools = scratch / "bin"
    tools.mkdir()
    (tools / "aws").symlink_to(HERE / "aws")
    (tools / "cfn-lint").symlink_to(programs / "cfn-lint")
    return tools


def in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def run_command(command: list[str], variables: dict[str, str], tools: Path) -> int:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    path = f"{tools}{os.pathsep}{os.environ['PATH']}"
    try:
        process = subprocess.Popen(command, env={**inherited, **variables, "PATH": path})
    except OSError as error:
        print(f"error: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126

    def forward(number: int, _frame: FrameType | None) -> None:
        # The terminal has sent Ctrl-C to the command too, and a second may mean "stop now".
        if not (number == signal.SIGINT and in_foreground()):
            process.send_signal(number)

    for number in STOP_SIGNALS:
        signal.signal(number, forward)
    status = process.wait()
    return status if status >= 0 else 128 - status


def print_exports(variables: dict[str, str], tools: Path) -> None:
    inherited = {name for name in os.environ if name.startswith("AWS_")} - variables.keys()
    print("unset", *sorted(inherited | {"AWS_PROFILE", "AWS_SESSION_TOKEN"}))
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")
    print(f'export PATH={shlex.quote(str(tools))}:"$PATH"', flush=True)


def supervise(command: list[str]) -> int:
    localstack_bin = install.virtualenv(HERE / "requirements/localstack.txt")
    ministack_bin = install.virtualenv(HERE / "requirements/ministack.txt")
    dynoxide_bin = install.dynoxide()

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="steadfast-")))
        dynoxide = dynoxide_service(dynoxide_bin)
        ministack = ministack_service(ministack_bin, scratch)
        localstack = localstack_service(localstack_bin, scratch, dynoxide.port)
        services = [
            stack.enter_context(started(service, scratch))
            for service in (dynoxide, ministack, localstack)
        ]
        for running in services:
            running.wait_until_ready()

        tools = client_tools(localstack_bin, scratch)
        variables = {
            **DUMMY_ACCOUNT,
            "AWS_ENDPOINT_URL": localstack.url,
            "AWS_ENDPOINT_URL_SQS": localstack.url,
            "AWS_ENDPOINT_URL_S3": localstack.url,
            # Directly, because LocalStack forwards only a few hundred requests a second.
            "AWS_ENDPOINT_URL_DYNAMODB": dynoxide.url,
            "STEADFAST_TEST_MINISTACK": ministack.url,
            "STEADFAST_TEST_PYTHON": str(localstack_bin / "python"),
        }
        if not command:
            print_exports(variables, tools)
            print(f"Ready, with logs in {scratch}. Ctrl-C stops.", file=sys.stderr)
            while True:
                time.sleep(1)
                for running in services:
                    running.check_alive()

        status = run_command(command, variables, tools)
        for running in services:
            try:
                running.check_alive()
            except SetupError as error:
                print(f"warning: {error}", file=sys.stderr)
        return status


def exit_on_signal(number: int, _frame: FrameType | None) -> None:
    sys.exit(128 + number)


def main(command: list[str]) -> int:
    if command[:1] in (["-h"], ["--help"]):
        print(__doc__, end="")
        return 0
    for number in STOP_SIGNALS:
        signal.signal(number, exit_on_signal)
    try:
        return supervise(command)
    except SetupError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
