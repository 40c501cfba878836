"""Ask Chromium about a page."""

import html
import json
import re
import shutil
import subprocess

import pytest


def look(probe, page, folder):
    """What `probe` leaves in its body, as JSON. It frames `page`, which itself allows no script."""
    names = ("chromium", "chromium-browser", "google-chrome")
    browser = next(filter(None, map(shutil.which, names)), None)
    if browser is None:
        pytest.skip("Chromium is not on PATH")
    (folder / "probe.html").write_text(probe.format(page=html.escape(page)))
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={folder / 'profile'}"]
    command = [browser, *flags, "--dump-dom", (folder / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.S)[1]))
