"""Pages in a real Chromium, in which no name resolves."""

import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

needs_chromium = pytest.mark.skipif(
    not (shutil.which("chromium") or os.environ.get("REQUIRE_TESTBEDS")), reason="needs Chromium on the PATH"
)


class Document(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.images, self.text, self.tags, self.attributes = {}, "", set(), set()
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(dict(attrs))
        if tag == "img":
            self.images[dict(attrs).get("alt")] = dict(attrs)["src"]

    def handle_data(self, data):
        self.text += data


def chromium(page, *more):
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-sync", "--disable-component-update", "--enable-logging=stderr", *more]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={page.with_suffix('.profile')}"]
    return subprocess.run(["chromium", *flags, page.as_uri()], capture_output=True, text=True, timeout=120, check=True)


def in_chromium(page):
    """The document as the browser built it, and its console."""
    done = chromium(page, "--dump-dom")
    return Document(done.stdout), [line for line in done.stderr.splitlines() if ":CONSOLE" in line]


def printed_pages(page):
    chromium(page, "--no-pdf-header-footer", f"--print-to-pdf={page.with_suffix('.pdf')}")
    return len(re.findall(rb"/Type /Page\b", page.with_suffix(".pdf").read_bytes()))
