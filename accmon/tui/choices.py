"""Checks the config file's columns, before the view takes the screen."""

from accmon.config import Config, suggestion
from accmon.outputs.columns import JOB_COLUMNS, process_columns

JOB_GRAPH_TITLE = "USE"


def with_gpu(title: str) -> str:
    """In lower case. A TPU's columns go by the same titles as a GPU's."""
    return " ".join(title.lower().split()).replace("tpu", "gpu").replace("dev", "gpu")


def check_columns(config: Config) -> None:
    of_processes = [each.title for each in process_columns({"gpu"})]
    for key, known in (
        ("process_columns", of_processes),
        ("job_columns", [*JOB_COLUMNS, JOB_GRAPH_TITLE]),
    ):
        titles = [each.lower() for each in known]
        for name in getattr(config.view, key):
            if with_gpu(name) not in titles:
                raise config.refusal(
                    f"view.{key}", f"no column {name!r}; {suggestion(name, titles)}"
                )
