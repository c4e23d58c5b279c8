"""A headless Chromium with real mouse, touch and keyboard input, over its DevTools pipe."""

import base64
import json
import os
import shutil
import subprocess

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
KEY_CODES = {"Tab": 9, "PageDown": 34, "ArrowUp": 38, "ArrowDown": 40}
SHIFT = 8


class Browser:
    def __init__(self, profile):
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
        command = [CHROMIUM, *FLAGS, *as_root, f"--user-data-dir={profile}"]
        # Chromium wants the pipe on descriptors 3 and 4.
        self.process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.events, self.unread, self.session = [], b"", {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in "Page", "Runtime", "Network":
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def emulate(self, width=1280, height=800, touch=False, forced_colours=False):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": touch}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.call("Emulation.setTouchEmulationEnabled", enabled=touch)
        colours = {"name": "forced-colors", "value": "active" if forced_colours else "none"}
        self.call("Emulation.setEmulatedMedia", features=[colours])

    def call(self, method, **params):
        request = {"id": 1, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while "id" not in (message := self._receive()):
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self.unread:
            chunk = self.process.stdout.read1()
            assert chunk, "Chromium ended"
            self.unread += chunk
        message, self.unread = self.unread.split(b"\0", 1)
        return json.loads(message)

    def seen(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def open(self, path, fragment=""):
        self.call("Input.dispatchMouseEvent", type="mouseMoved", x=0, y=0)
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri() + fragment)
        self._wait_until_loaded()

    def reload(self):
        self.events[:] = [e for e in self.events if e["method"] != "Page.loadEventFired"]
        self.call("Page.reload")
        self._wait_until_loaded()

    def _wait_until_loaded(self):
        while not self.seen("Page.loadEventFired"):
            self.events.append(self._receive())

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def each(self, selector, expression):
        """The value of `expression` for each matching element `e`."""
        return self.evaluate(f"[...document.querySelectorAll({selector!r})].map(e => {expression})")

    def texts(self, selector):
        return self.each(selector, "e.textContent")

    def boxes(self, selector):
        return self.each(selector, "e.getBoundingClientRect().toJSON()")

    def _centre(self, selector, index):
        box = self.evaluate(
            f"{{ const e = document.querySelectorAll({selector!r})[{index}];"
            "e.scrollIntoView({block: 'nearest'}); e.getBoundingClientRect().toJSON() }"
        )
        return {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}

    def tap(self, selector, index):
        centre = self._centre(selector, index)
        self.evaluate("tapped = new Promise(done => addEventListener('click', done)), null")
        self.call("Input.dispatchTouchEvent", type="touchStart", touchPoints=[centre])
        self.call("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])
        # The click follows the touch a little later.
        waiting = "Promise.race([tapped, new Promise(done => setTimeout(done, 10000))])"
        self.call("Runtime.evaluate", expression=waiting, awaitPromise=True)

    def point(self, selector, index):
        centre = self._centre(selector, index)
        self.call("Input.dispatchMouseEvent", type="mouseMoved", **centre)
        return centre

    def click(self, selector, index, modifiers=0):
        press = {"button": "left", "clickCount": 1, "modifiers": modifiers}
        centre = self.point(selector, index)
        for kind in "mousePressed", "mouseReleased":
            self.call("Input.dispatchMouseEvent", type=kind, **press, **centre)

    def press(self, key):
        for kind in "rawKeyDown", "keyUp":
            self.call(
                "Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=KEY_CODES[key]
            )

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))

    def close(self):
        self.session = {}
        self.call("Browser.close")
        self.process.communicate()
