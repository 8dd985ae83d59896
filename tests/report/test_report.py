"""The report's page and its charts."""

import pytest
from playwright.sync_api import sync_playwright
from support import tiny
from support.nights import train_and_report

from kfp_finetune.data import prepare_dataset
from kfp_finetune.errors import SourceError
from kfp_finetune.evaluation import evaluate
from kfp_finetune.records import Result
from kfp_finetune.report import chart, write_report
from kfp_finetune.settings import DataSettings, TrainingSettings
from kfp_finetune.training import train

MARKUP = '</td><script>document.title="x"</script><img src="http://127.0.0.1:1/"> &amp; {{ 7*7 }}'


def test_in_a_browser_users_text_stays_text_and_the_page_needs_nothing_else(
    chromium, model, tmp_path
):
    rows = [{"prompt": f"{i} {MARKUP}", "completion": MARKUP} for i in range(8)]
    path = tiny.write_jsonl(tmp_path / "<b>rows.jsonl", rows)
    _, folder = train_and_report(
        model, prepare_dataset(path, model, DataSettings(system_prompt=MARKUP))
    )
    result, uri, requests = Result.read(folder), (folder / "report.html").as_uri(), []
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=quiet).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto(uri)

        assert requests == [uri]
        assert page.locator("script, img, b").count() == 0
        assert page.locator(".row .reference").first.inner_text() == MARKUP
        assert MARKUP in page.inner_text("#settings")
        assert str(path) in page.inner_text("#inputs")
        assert result.inputs["model"].fingerprint in page.inner_text("#inputs")
        assert page.locator(".example mark").first.inner_text() == f"{MARKUP}<|im_end|>"
        assert "Rows read\t8" in page.inner_text("#data")
        assert result.verdict in " ".join(page.inner_text("#verdict").split())
        assert f"{result.base.loss:.4f}\t{result.tuned.loss:.4f}" in page.inner_text("#scores")
        assert page.text_content("#best text") == f"best: step {result.best_step}"
        assert page.is_visible("#best circle")


@pytest.mark.parametrize("steps", [1, 7, 100_000])
def test_the_chart_stays_small_and_inside_its_frame(steps):
    metrics = [{"step": step, "loss": 3 / step} for step in range(1, steps + 1)]
    metrics += [{"step": 0, "eval_loss": 4.2}, {"step": steps, "eval_loss": 0.0}]

    drawn = chart.curve(metrics, best_step=steps)

    assert len(drawn.training) <= 300
    assert drawn.best == (chart.RIGHT, chart.BOTTOM)
    for x, y in drawn.training + drawn.held_out:
        assert chart.LEFT <= x <= chart.RIGHT
        assert chart.TOP <= y <= chart.BOTTOM


def test_an_evaluation_of_another_training_is_refused(model, data):
    first, second = (train(model, data.folder, TrainingSettings(max_steps=n)) for n in (1, 2))

    with pytest.raises(SourceError, match="not of this training"):
        write_report(first.folder, evaluate(model, second.tuned, data.folder))
