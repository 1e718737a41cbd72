"""Parses metrics and logs, and runs code in a subprocess to isolate its telemetry setup."""

import json
import os
import subprocess
import sys
import textwrap
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import ROOT


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [s for f in text_string_to_metric_families(text) for s in f.samples]

    @classmethod
    def from_port(cls, port):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=30) as response:
            return cls(response.read().decode())

    def select(self, name, **labels):
        name = f"toolmesh_{name}"
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def get_total(self, name, **labels):
        return sum(sample.value for sample in self.select(name, **labels))


def parse_json_lines(text):
    """Parses each newline-terminated line of `text` as JSON."""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def build_python_command(code):
    return [sys.executable, "-c", textwrap.dedent(code)]


def run_python(code, env=None):
    result = subprocess.run(
        build_python_command(code),
        env=os.environ | (env or {}),
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result
