import logging
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from leansvm.cli.progress import LOG_LEVEL_VARIABLE, isolate_logging, set_verbosity
from tests import world

CLASSIFY = "classify model.json --image s.tif -o map.tif --chunk-size 32"

logger = logging.getLogger("leansvm.example")


@pytest.fixture(autouse=True)
def unset_log_level(monkeypatch):
    monkeypatch.delenv(LOG_LEVEL_VARIABLE, raising=False)


def run_on_terminal(*arguments):
    """Run Python with a pseudo-terminal as stderr, and return what it wrote there."""
    controller, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    output = b""
    with subprocess.Popen([sys.executable, *arguments], stderr=terminal, env=environment):
        os.close(terminal)
        with suppress(OSError):  # Linux reports the end of a terminal's output as EIO
            while block := os.read(controller, 4096):
                output += block
    os.close(controller)
    return output.decode()


def run_python(script):
    """Run `script` in a process without pytest's log handlers, and return its stderr."""
    command = [sys.executable, "-c", script]
    return subprocess.run(command, check=True, capture_output=True, text=True).stderr


def test_progress_is_bar_on_terminal_and_lines_otherwise(cli, model):
    world.write_raster("s.tif", world.make_pixels()[0])
    assert cli(CLASSIFY).err.startswith("Classifying s.tif: 0 of 12 tasks done\n")
    output = run_on_terminal("-m", "leansvm", *CLASSIFY.split())
    assert "━" in output and "/12" in output


def test_log_record_erases_bar_before_printing():
    script = """
        import logging
        from leansvm.cli.progress import set_verbosity, show_progress
        set_verbosity(1)
        with show_progress() as report_progress:
            report_progress("Stage", 0, 2)
            logging.getLogger("leansvm").info("marker")
    """
    before, _, after = run_on_terminal("-c", script).partition("INFO")
    erase_line = "\x1b[2K"
    assert erase_line in before.rpartition("0/2")[2]
    assert "marker" in after and "0/2" in after


@pytest.mark.parametrize(
    ("verbosity", "expected"),
    [(0, []), (1, ["warning", "step"]), (2, ["warning", "step", "detail"])],
)
def test_verbosity_selects_levels(capsys, verbosity, expected):
    with isolate_logging():
        set_verbosity(verbosity)
        logger.warning("warning")
        logger.info("step")
        logger.debug("detail")
        logging.getLogger("library").error("library")
    logger.info("afterwards")
    assert [line.split()[-1] for line in capsys.readouterr().err.splitlines()] == expected
    assert LOG_LEVEL_VARIABLE not in os.environ


def test_log_omits_credentials_in_messages_and_tracebacks(capsys):
    url = "https://user:secret@127.0.0.1/a.tif?token=secret"
    with isolate_logging():
        set_verbosity(2)
        logger.debug("Reading %s", url, exc_info=OSError(url))
    output = capsys.readouterr().err
    assert output.count("https://127.0.0.1/a.tif") == 2 and "secret" not in output


def test_libraries_log_nothing():
    script = """
        import logging
        from leansvm.cli.progress import isolate_logging
        with isolate_logging():
            import distributed
            for name in ("distributed.scheduler", "tornado.application", "rasterio", "leansvm"):
                logging.getLogger(name).error("failure")
    """
    assert run_python(script) == ""


def test_worker_preload_inherits_level():
    script = """
        import logging
        from leansvm.cli.progress import dask_setup
        dask_setup(None)
        logging.getLogger("leansvm.task").info("step")
        logging.getLogger("leansvm.task").debug("detail")
    """
    with isolate_logging():
        set_verbosity(1)
        output = run_python(script)
    assert "leansvm.task: step" in output and "detail" not in output


def test_environment_variable_sets_default_level(cli, monkeypatch):
    monkeypatch.setenv(LOG_LEVEL_VARIABLE, "info")
    assert "Loading the job" in cli("run none.yaml").err
    monkeypatch.setenv(LOG_LEVEL_VARIABLE, "loud")
    cli("run none.yaml").assert_refused(LOG_LEVEL_VARIABLE, "'loud'", "INFO or DEBUG")
