import re
import runpy
import shlex

import pytest
from kfp import compiler
from support.kfp_server import KfpServer
from support.processes import ROOT

from kfp_finetune.cli.commands import build_parser
from kfp_finetune.cli.flags import given_settings
from kfp_finetune.client.server import Server
from kfp_finetune.metrics.metric import Metric
from kfp_finetune.outcomes.notify import URL_FILE
from kfp_finetune.pipelines import Site, compile_pipeline, finetune_on
from kfp_finetune.settings import Settings, read_config
from kfp_finetune.trainers.torchtune.config import CONFIGS

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted((ROOT / "docs").rglob("*.md")),
]


def all_text():
    return "".join(page.read_text() for page in PAGES)


def blocks(language, page=""):
    text = (ROOT / "docs" / page).read_text() if page else all_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def test_the_reference_pages_are_current():
    pages = runpy.run_path(ROOT / "scripts/reference_docs.py")["pages"]()

    assert pages == {path: path.read_text() for path in pages}, "run `make generate`"


def test_every_command_in_the_docs_is_accepted(monkeypatch):
    monkeypatch.chdir(ROOT)
    lines = "".join(blocks("sh")).replace("\\\n", " ")
    lines = lines.replace(" 1B_lora", f" {CONFIGS}/llama3_2/1B_lora")
    lines = lines.replace("kfp-finetune plan --config old.yaml", "")  # Its guide shows a refusal.
    inline = re.findall(r"`(kfp-finetune [^`]* --[^`]*(?<!\.))`", all_text())
    parts = [*re.split(r"\n| && | -- | \| ", lines), *inline]
    commands = [shlex.split(part, comments=True) for part in parts]

    ours = [command[1:] for command in commands if command and command[0].endswith("kfp-finetune")]

    assert len(ours) >= 3
    for arguments in ours:
        parsed = build_parser().parse_args(arguments)
        if arguments[0] in ("run", "tune", "plan", "submit", "schedule"):
            Settings(**given_settings(parsed))


@pytest.mark.parametrize(
    "source",
    [source for source in blocks("python") if "@dsl.pipeline" in source],
    ids=lambda source: re.findall(r"def (\w+)", source)[-1],
)
@pytest.mark.integration
def test_an_example_pipeline_compiles(tmp_path, source):
    (tmp_path / "example.py").write_text(source)

    pipeline = runpy.run_path(str(tmp_path / "example.py"))[re.findall(r"def (\w+)", source)[-1]]
    compiler.Compiler().compile(pipeline, str(tmp_path / "example.yaml"))

    assert "mountPath: /mnt/kfp-finetune" in (tmp_path / "example.yaml").read_text()


@pytest.mark.integration
def test_the_other_snippets_run(monkeypatch, tmp_path, store):
    (client,), metrics = blocks("python", "client.md"), blocks("python", "evaluation.md")
    (tmp_path / "mine.py").write_text("".join(metrics))
    grader = Metric(f"{tmp_path}/mine.py:within_budget", store)
    of_lists = Metric(f"{tmp_path}/mine.py:variety", store)
    others = {source for source in blocks("python") if "@dsl.pipeline" not in source}
    # test_guides.py runs the guide's.
    assert others == {client, *metrics, *blocks("python", "guides/call-tools.md")}

    with KfpServer() as server:
        get = Server.get

        def get_ended(self, run_id):
            server.end(server.objects["runs"][run_id], "succeeded")
            return get(self, run_id)

        monkeypatch.setattr(Server, "get", get_ended)
        exec(client.replace("http://localhost:8080", server.url), {})
        server.shutdown()

    assert (len(server.all("runs")), len(server.all("recurringruns"))) == (3, 1)
    assert (grader.takes_lists, of_lists.takes_lists) == (False, True)
    assert grader.function(prompt="", answer="cat", reference="", row={"max_characters": "2"}) == 0
    assert of_lists.function(["", ""], ["cat", "cat"], ["cat", "cow"]) == 0.5


def test_every_message_in_troubleshooting_is_one_that_the_code_gives():
    quoted = re.findall(r"^\| `(.+?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    source = "".join(path.read_text() for path in ROOT.glob("src/**/*.py"))

    assert len(quoted) > 20
    assert [text for text in quoted if text not in re.sub(r'"\s+f?"', "", source)] == []


def test_the_example_settings_are_accepted(tmp_path):
    assert blocks("yaml")
    for text in blocks("yaml"):
        (tmp_path / "run.yaml").write_text(text)
        Settings(**{"model": "m", "dataset": "d"} | read_config(tmp_path / "run.yaml"))


def test_the_demo_config_names_columns_that_its_data_has():
    settings = Settings(**read_config(ROOT / "examples/bike_shop.yaml"))

    header = (ROOT / settings.dataset).read_text().splitlines()[0]

    assert header == f"{settings.prompt_column},{settings.response_column}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())

    for path, anchor in links:
        target = page.parent / (path or page.name)
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()

    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT)}" not in readme] == []


def test_the_secrets_that_the_docs_create_are_those_that_the_pipeline_reads(tmp_path):
    text = "".join(blocks("sh")).replace("\\\n", " ")
    created = re.findall(r"kubectl create secret generic (\S+)(.*)", text)
    site = Site(defaults=read_config(ROOT / "examples/site.yaml"))
    compile_pipeline(finetune_on(site), tmp_path / "site.yaml")
    compiled = (tmp_path / "site.yaml").read_text()

    assert len(created) == 3
    for name, rest in created:
        assert f"secretName: {name}\n" in compiled
        keys = set(re.findall(r"literal=(\w+)", rest)) - {URL_FILE.name}
        assert all(f"/{key} " in " ".join(compiled.split()) for key in keys)


def test_the_guide_shows_the_sites_example_file():
    assert (ROOT / "examples/site.yaml").read_text().partition("\n")[2] in blocks("yaml")
