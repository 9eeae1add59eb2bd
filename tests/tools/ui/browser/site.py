"""What a user does on the page, in a call each."""

import json
from urllib.parse import urlencode

from ithaca.engine.config.load import load_config_or_recipe

PATIENCE_MS = 120_000
MARKUP = """<img src=x onerror="document.title='run'"><b>&amp;%{x}"""


def expect(locator):
    from playwright.sync_api import expect  # Without playwright, the tests are still collected, and then skipped.

    return expect(locator)


class Site:
    def __init__(self, page, project, address):
        self.page, self.project, self.runs, self.address = page, project, project / "runs", address

    def open(self, place, **state):
        self.page.goto(f"{self.address}#{place}{'?' * bool(state)}{urlencode(state, doseq=True)}")

    def field(self, name):
        return self.page.locator(f"#choices [name={name}]")

    def button(self, name):
        return self.page.locator("dialog[open], body:not(:has(dialog[open]))").get_by_role(
            "button", name=name, exact=True
        )

    def shows(self, selector, text):
        expect(self.page.locator(selector)).to_contain_text(text)

    def layouts(self):
        """Waits for the search, and gives the layouts' rows."""
        expect(self.page.locator("#plans:not(.stale) #layouts:not(.stale)")).to_contain_text("Fastest first")
        return self.page.locator("#layouts tbody tr")

    def pick(self, layout):
        self.layouts().filter(has=self.page.get_by_label(layout, exact=True)).click()
        expect(self.page.locator("#estimate h1")).to_have_text(layout)

    def download(self):
        with self.page.expect_download() as download:
            self.button("Download YAML").click()
        download.value.save_as(path := self.project / "downloaded.yaml")
        return path

    def downloaded(self):
        return load_config_or_recipe(self.download())

    def in_state(self, state):
        """The error comes first, since it says why a state is not reached."""
        ended = "finished|failed|paused|stopped"
        self.page.wait_for_function(
            "(states) => !run.hidden && document.getElementById('run-state').textContent.match(states)",
            arg=f"{state}|failed" if state in ended else f"{state}|{ended}",
        )
        assert self.page.locator("#run-state").inner_text() == state, self.page.locator("#run-error").inner_text()

    def resume(self, overrides=None):
        """Resumes the selected run, and waits until it has started."""
        if not self.page.locator("dialog").is_visible():
            self.button("Resume").click()
        if overrides is not None:
            self.page.locator("dialog textarea").fill(overrides)
        self.button("Resume").click()
        expect(self.page.locator("#run-state")).to_have_class("pill starting")

    def traces(self, key):
        found = f"document.getElementById({json.dumps(f'chart-{key}')})?.data"
        return self.page.wait_for_function(f"() => {found}?.map(({{ name, x, y }}) => ({{ name, x, y }}))").json_value()


def rows(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
