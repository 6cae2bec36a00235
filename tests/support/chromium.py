"""Controls headless Chromium through the DevTools protocol, on a socket instead of a port."""

import itertools
import json
import os
import shutil
import socket

from scripts.stack.child import ChildProcess, wait_until

# Both names resolve to loopback. A page from either is not a secure context.
INSECURE_HOST = "insecure.test"
STORAGE_BLOCKED_HOST = "storage-blocked.test"
COMMAND_TIMEOUT_SECONDS = 60

_OPTIONS = [
    "--headless",
    "--disable-gpu",
    "--no-first-run",
    "--remote-debugging-pipe",
    # The remaining options restrict the browser to loopback.
    "--no-proxy-server",
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_BLOCK_SETTING = 2
_PREFERENCES = {
    "profile": {
        "content_settings": {"exceptions": {"cookies": {f"{STORAGE_BLOCKED_HOST},*": {"setting": _BLOCK_SETTING}}}}
    }
}


class Chromium(ChildProcess):
    def __init__(self, profile_directory):
        (profile_directory / "Default").mkdir()
        (profile_directory / "Default/Preferences").write_text(json.dumps(_PREFERENCES))
        self._socket, self._child_socket = socket.socketpair()
        self._socket.settimeout(COMMAND_TIMEOUT_SECONDS)
        self._received_bytes = b""
        self._command_ids = itertools.count(1)
        # Chromium reads commands from file descriptor 3, and writes responses to 4.
        descriptor = self._child_socket.fileno()
        command = ["bash", "-c", f'exec "$0" "$@" 3<&{descriptor} 4>&{descriptor}', shutil.which("chromium"), *_OPTIONS]
        command.append(f"--user-data-dir={profile_directory}")
        if os.geteuid() == 0:
            command.append("--no-sandbox")
        super().__init__("Chromium", command, profile_directory / "chromium.log", pass_fds=[descriptor])

    def __exit__(self, *exception_info):
        super().__exit__(*exception_info)
        self._socket.close()
        self._child_socket.close()

    def send_command(self, method, session_id=None, **parameters):
        """Return the command's result. Events are discarded."""
        command = {"id": next(self._command_ids), "method": method, "params": parameters}
        if session_id:
            command["sessionId"] = session_id
        self._socket.sendall(json.dumps(command).encode() + b"\0")
        while (message := self._receive_message()).get("id") != command["id"]:
            pass
        assert "error" not in message, message
        return message["result"]

    def _receive_message(self):
        while b"\0" not in self._received_bytes:
            self._received_bytes += self._socket.recv(1 << 16)
        message, _, self._received_bytes = self._received_bytes.partition(b"\0")
        return json.loads(message)


class BrowserWindow:
    """Windows with the same `context_id` share their storage."""

    def __init__(self, chromium, context_id):
        self._chromium = chromium
        target = chromium.send_command(
            "Target.createTarget", url="about:blank", browserContextId=context_id, newWindow=True
        )
        self._session_id = chromium.send_command("Target.attachToTarget", flatten=True, **target)["sessionId"]

    def load_page(self, url):
        """Wait until the page's script has set `window.isLoaded`."""
        self._chromium.send_command("Page.navigate", self._session_id, url=url)
        wait_until(f"{url} to load", lambda: self.run_script("window.isLoaded"))

    def run_script(self, script):
        """Return the value of the last statement, awaited if it is a promise. Fails if the script throws."""
        result = self._chromium.send_command(
            "Runtime.evaluate", self._session_id, expression=script, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in result, result["exceptionDetails"]
        return result["result"].get("value")
