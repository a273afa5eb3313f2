"""`leansvm demo`: simulated images, their labels, and a job that uses them."""

from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

from leansvm.demo.scene import write_scene
from leansvm.demo.season import write_season
from leansvm.output.manifest import Output
from leansvm.output.transaction import open_output
from leansvm.storage.paths import Location


def write_demo(directory: Path, *, season: bool = False, overwrite: bool = False) -> Path:
    """Write one scene, or a cloudy `season`, to `directory`, and return the job file's path.

    `overwrite` allows replacing files that leansvm did not write.
    """
    with TemporaryDirectory() as temporary_name:
        source_root = Path(temporary_name)
        (write_season if season else write_scene)(source_root)
        job_template = files("leansvm.demo") / ("season.yaml" if season else "job.yaml")
        (source_root / "config.yaml").write_bytes(job_template.read_bytes())
        for source in sorted({path.parent for path in source_root.rglob("*") if path.is_file()}):
            target = Location.parse(directory / source.relative_to(source_root))
            _copy_files(source, target, overwrite=overwrite)
    return directory / "config.yaml"


def _copy_files(source: Path, target: Location, *, overwrite: bool) -> None:
    """Copy the files in `source` to `target` as one output, so that no user's file is replaced."""
    paths = [path for path in sorted(source.iterdir()) if path.is_file()]
    contents = {target / path.name: [path.read_bytes()] for path in paths}
    targets = list(contents)
    with open_output(Output.parse(targets[0]), targets, overwrite=overwrite) as transaction:
        transaction.write("demo", contents)
