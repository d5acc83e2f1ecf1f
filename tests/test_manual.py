"""The examples in the manual, the notebooks and the configs all run."""

import re
import shlex
from pathlib import Path

import nbformat
import pytest
import typer.main
from nbclient import NotebookClient
from nets import dataset, small, trained
from torch.utils.data import DataLoader

from tcompress.cli.commands import app
from tcompress.config import Compression, Experiment, Preprocessing, Training
from tcompress.files import parse_yaml
from tcompress.sweeps import expand, read_experiment

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [each for each in PAGES if blocks(each, "python")], ids=lambda page: page.name)
def test_python_examples(page):
    train, val = (DataLoader(dataset(split), 16) for split in ("train", "val"))
    names = {"model": trained(), "MyNet": small, "train_loader": train, "val_loader": val, "x": next(iter(val))[0][:1]}
    for block in blocks(page, "python"):
        exec(block, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_settings_and_links(page):
    commands = typer.main.get_command(app).commands
    for block in blocks(page, "sh"):
        for line in re.findall(r"\btcompress (\w+ .*)", block):
            name, *words = shlex.split(line, comments=True)
            commands[name].make_context(name, words)
    for block in blocks(page, "yaml"):
        assert expand(parse_yaml(block, page))
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists()


def test_every_setting_is_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    for schema in (Experiment, Compression, Training, Preprocessing):
        assert [name for name in schema.model_fields if f"`{name}`" not in text] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_configs_are_valid(path):
    assert all(each.all_stages[0].compress for each in expand(read_experiment(path), path).values())


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebooks(path, tmp_path):
    notebook = nbformat.read(path, 4)
    for cell in notebook.cells:  # small, and with nothing to download
        cell.source = cell.source.replace("resnet18.tv_in1k", "test_resnet").replace("pretrained=True", "")
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert any(cell.get("outputs") for cell in notebook.cells)
