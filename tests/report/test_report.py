import pytest
from playwright.sync_api import sync_playwright
from support import tiny
from support.processes import program

from kfp_finetune.data import prepare_dataset
from kfp_finetune.errors import RejectedError, SourceError
from kfp_finetune.evaluation import evaluate
from kfp_finetune.records import Result
from kfp_finetune.report import chart, write_report
from kfp_finetune.runs.deliver import deliver
from kfp_finetune.settings import DataSettings, TrainingSettings, VerdictSettings
from kfp_finetune.training import train

MARKUP = '</td><script>document.title="x"</script><img src="http://127.0.0.1:1/"> &amp; {{ 7*7 }}'


def finish(model, data, min_improvement=0.0, **settings):
    chosen = TrainingSettings(**{"learning_rate": 1e-2, "max_steps": 8} | settings)
    trained = train(model, data.folder, chosen)
    evaluation = evaluate(model, trained.tuned, data.folder)
    verdict = VerdictSettings(min_improvement=min_improvement)
    return trained.folder, write_report(trained.folder, evaluation, verdict)


def test_in_a_browser_users_text_stays_text_and_the_page_needs_nothing_else(model, tmp_path):
    rows = [{"prompt": f"{i} {MARKUP}", "completion": MARKUP} for i in range(8)]
    path = tiny.write_jsonl(tmp_path / "<b>rows.jsonl", rows)
    _, folder = finish(model, prepare_dataset(path, model, DataSettings(system_prompt=MARKUP)))
    result, uri, requests = Result.read(folder), (folder / "report.html").as_uri(), []
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]

    with sync_playwright() as playwright:
        chromium = program("chromium", "chromium-browser", "google-chrome")
        page = playwright.chromium.launch(executable_path=chromium, args=quiet).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto(uri)

        assert requests == [uri]
        assert page.locator("script, img, b").count() == 0
        assert page.locator("#samples td").nth(1).inner_text() == MARKUP
        assert MARKUP in page.inner_text("#settings")
        assert str(path) in page.inner_text("#inputs")
        assert result.inputs["model"].fingerprint in page.inner_text("#inputs")
        assert page.locator(".example mark").first.inner_text() == f"{MARKUP}<|im_end|>"
        assert "Rows read\t8" in page.inner_text("#data")
        assert result.verdict in page.inner_text("#verdict")
        assert f"{result.base.loss:.4f}\t{result.tuned.loss:.4f}" in page.inner_text("#scores")
        assert page.text_content("#best text") == f"best: step {result.best_step}"
        assert page.is_visible("#best circle")


@pytest.mark.parametrize("steps", [1, 7, 100_000])
def test_the_chart_stays_small_and_inside_its_frame(steps):
    metrics = [{"step": step, "loss": 3 / step} for step in range(1, steps + 1)]
    metrics += [{"step": 0, "eval_loss": 4.2}, {"step": steps, "eval_loss": 0.0}]

    drawn = chart.loss_chart(metrics, best_step=steps)

    assert len(drawn.training) <= 300
    assert drawn.best == (chart.RIGHT, chart.BOTTOM)
    for x, y in drawn.training + drawn.held_out:
        assert chart.LEFT <= x <= chart.RIGHT
        assert chart.TOP <= y <= chart.BOTTOM


def names(folder):
    return sorted(path.name for path in folder.glob("[!.]*"))


def test_a_rejected_run_keeps_its_checkpoint_and_leaves_the_earlier_model(model, data, tmp_path):
    deliver(*finish(model, data), tmp_path)
    earlier = (tmp_path / "model/model.safetensors").read_bytes()

    with pytest.raises(RejectedError, match=r"less than the 99\.0%"):
        deliver(*finish(model, data, min_improvement=0.99, seed=1), tmp_path)

    assert Result.read(tmp_path).status == "rejected"
    assert names(tmp_path / "rejected") == ["adapter", "model"]
    assert (tmp_path / "model/model.safetensors").read_bytes() == earlier


def test_a_run_that_never_beats_its_base_exports_nothing(model, data, tmp_path):
    with pytest.raises(RejectedError, match="No checkpoint beat the base model"):
        deliver(*finish(model, data, method="full", learning_rate=5, max_steps=2), tmp_path)

    assert names(tmp_path) == ["metrics.jsonl", "report.html", "result.json", "tensorboard"]
    assert Result.read(tmp_path).best_step == 0


def test_an_evaluation_of_another_training_is_refused(model, data):
    first, second = (train(model, data.folder, TrainingSettings(max_steps=n)) for n in (1, 2))

    with pytest.raises(SourceError, match="not of this training"):
        write_report(first.folder, evaluate(model, second.tuned, data.folder))


def test_a_new_result_leaves_no_part_of_the_last_one(model, data, tmp_path):
    deliver(*finish(model, data), tmp_path)

    deliver(*finish(model, data, method="full"), tmp_path)

    assert names(tmp_path) == [
        "metrics.jsonl",
        "model",
        "report.html",
        "result.json",
        "tensorboard",
    ]
