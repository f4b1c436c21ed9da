"""The `sitta` command. Commands import torch only when they run, so that `--help` is quick."""

import typer

from sitta_sdk.cli.demo import demo
from sitta_sdk.cli.evaluate import evaluate, tune
from sitta_sdk.cli.export import export
from sitta_sdk.cli.plumbing import command
from sitta_sdk.cli.predict import predict
from sitta_sdk.cli.train import train

app = typer.Typer(
    help="Adapt a segmenter to each image, with no labels and no memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for function in (demo, predict, evaluate, tune, train, export):
    app.command()(command(function))
