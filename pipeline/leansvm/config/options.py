"""Every option, declared once as a dataclass field: `name: Annotated[type, Option(...)] = default`.

The job file's keys, the command-line flags, validation and path resolution all derive from these
declarations. `--help` imports this module, so it must import nothing heavy.

Stored fingerprints digest the name and value of each field that differs from its default. Adding
a field is therefore safe, but renaming one or changing a default invalidates finished outputs.
"""

from dataclasses import KW_ONLY, MISSING, dataclass, field, fields, is_dataclass, replace
from typing import Annotated, Any, Literal, get_args, get_origin

from msgspec import Meta

from leansvm.errors import InputError

Auto = Literal["auto"]
KernelName = Literal["rbf", "laplacian"]
Method = Literal["refined", "direct", "qp", "fixed_point"]
Selector = Literal["nsvm", "greedy_kpca", "kpca"]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
Count = Annotated[int, Meta(ge=1)]
Colour = Annotated[
    str, Meta(pattern=r"^#[0-9a-fA-F]{6}$", description='a colour such as "#1b7837", in quotes')
]
Paths = str | tuple[str, ...]


@dataclass(frozen=True)
class Option:
    """What a field's type and default do not say about an option.

    Attributes
    ----------
    help : the flag's help text, to which the default is appended
    metavar : the placeholder for the flag's value
    flag : the flag's name without dashes, if it differs from the key; for a nested section, the
        prefix of its flags
    file_only : whether the option has no flag
    repeatable : whether the flag is given once for each item, instead of once with commas
    scenes_only : whether the option is refused for tables
    is_path : whether text values are paths or URLs, to be resolved against a base directory
    keywords : the text values of a path option that are not paths
    is_template : whether the path may contain placeholders such as `{name}`
    keeps_trailing_slash : whether a final `/` is significant, as a request for a directory
    """

    help: str = ""
    metavar: str | None = None
    _: KW_ONLY
    flag: str | None = None
    file_only: bool = False
    repeatable: bool = False
    scenes_only: bool = False
    is_path: bool = False
    keywords: tuple[str, ...] = ()
    is_template: bool = False
    keeps_trailing_slash: bool = False


@dataclass(frozen=True)
class Declaration:
    """One field of an options dataclass. `default` is `MISSING` if the option is required."""

    field_name: str
    annotation: Any
    default: Any
    option: Option

    @property
    def value_type(self) -> Any:
        """The annotation without its outermost metadata."""
        is_annotated = get_origin(self.annotation) is Annotated
        return get_args(self.annotation)[0] if is_annotated else self.annotation

    @property
    def section_type(self) -> Any:
        """The options dataclass that the value or its items have, or None if there is none."""
        return next(filter(is_dataclass, (self.value_type, *get_args(self.value_type))), None)


def get_declarations(options_type: type) -> dict[str, Declaration]:
    """Return the fields of the dataclass `options_type` by key; that of `class_` is `class`."""
    declarations = {}
    for member in fields(options_type):
        metadata = getattr(member.type, "__metadata__", ())
        option = next((item for item in metadata if isinstance(item, Option)), Option())
        default = member.default if member.default_factory is MISSING else member.default_factory()
        declarations[member.name.rstrip("_")] = Declaration(
            member.name, member.type, default, option
        )
    return declarations


def check_table_options(options: ReadOptions) -> None:
    """Raise `InputError` if `options`, which are for a table, set a scenes-only option."""
    for key, declaration in get_declarations(type(options)).items():
        value = getattr(options, declaration.field_name)
        if declaration.option.scenes_only and value != declaration.default:
            raise InputError(
                f"{key} applies to scenes and maps, not to tables, but is {value!r}; leave it out"
            )


def to_tuple(paths: Paths) -> tuple[str, ...]:
    """Return `paths`, which is one string or several, as a tuple."""
    return (paths,) if isinstance(paths, str) else paths


# Options that several unrelated sections share

Seed = Annotated[int, Meta(ge=0), Option("The random seed.", "N")]
_DecimalMark = Annotated[
    Literal[".", ","] | None, Option("A CSV's decimal mark, where it is ambiguous.", "MARK")
]


@dataclass(frozen=True, kw_only=True)
class ClassStyle:
    """The display name and colour of one class."""

    name: Annotated[str | None, Option("Rename a class.", "CLASS=NAME", repeatable=True)] = None
    colour: Annotated[
        Colour | None, Option("Colour a class.", "CLASS=#RRGGBB", repeatable=True)
    ] = None


@dataclass(frozen=True, kw_only=True)
class StacOptions:
    """A search of a STAC catalogue."""

    url: Annotated[str, Option("The catalogue's root URL.")]
    collections: Annotated[str | tuple[str, ...], Option("The collections to search.")] = ()
    query: Annotated[dict[str, Any], Option("Conditions on an Item's properties.")] = field(
        default_factory=dict
    )
    sign: Annotated[str | None, Option("The dotted name of a function that signs an Item.")] = None


_ClassStyles = Annotated[dict[str, ClassStyle], Option("Names and colours by class.", flag="class")]
_StacSearch = Annotated[StacOptions | None, Option("A catalogue search.", file_only=True)]


# Inputs


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a scene or a table."""

    bands: Annotated[
        tuple[Count | str, ...] | None, Option("Bands to use, by number from 1 or by name.", "LIST")
    ] = None
    band_names: Annotated[
        tuple[str, ...] | None, Option("Names for all the stacked bands.", "LIST", scenes_only=True)
    ] = None
    nodata: Annotated[
        float | Literal["none"] | None,
        Option("An additional nodata value; `none` makes every value valid.", "VALUE"),
    ] = None
    valid_range: Annotated[
        tuple[float, float] | None, Option("Raw values outside this range are nodata.", "MIN,MAX")
    ] = None
    scale: Annotated[
        float | tuple[float, ...] | None,
        Option("Multiplies raw values; one number, or one for each band.", "S"),
    ] = None
    offset: Annotated[
        float | tuple[float, ...] | None, Option("Is added after the scale.", "O")
    ] = None
    aoi: Annotated[
        str | tuple[float, float, float, float] | None,
        Option(
            "A file of polygons, or LEFT,BOTTOM,RIGHT,TOP.", "AREA", scenes_only=True, is_path=True
        ),
    ] = None
    mask: Annotated[
        Paths | None,
        Option(
            "A cloud mask, or one for each image; or `none`.",
            "FILE",
            repeatable=True,
            scenes_only=True,
            is_path=True,
            keywords=("none",),
            is_template=True,
        ),
    ] = None
    mask_values: Annotated[
        tuple[int, ...] | None,
        Option("The mask values to exclude; by default all but 0.", "LIST", scenes_only=True),
    ] = None
    mask_bits: Annotated[
        tuple[Annotated[int, Meta(ge=0, le=63)], ...] | None,
        Option("Exclude pixels with any of these mask bits set.", "LIST", scenes_only=True),
    ] = None
    max_missing: Annotated[
        Fraction | None, Option("The fraction of features that may be missing.", "FRACTION")
    ] = None
    composite: Annotated[
        str | None,
        Option("Combine the images: `all`, or by a period such as 2M.", "PERIOD", scenes_only=True),
    ] = None
    dates: Annotated[
        str | None,
        Option("The days to use, such as 2023-01-01/2023-12-31.", "FIRST/LAST", scenes_only=True),
    ] = None
    crs: Annotated[
        str | int | None, Option("The map's CRS, instead of the images'.", "CRS", scenes_only=True)
    ] = None
    resolution: Annotated[
        Positive | None,
        Option("The map's pixel size, in its CRS's units.", "SIZE", scenes_only=True),
    ] = None
    decimal: _DecimalMark = None


@dataclass(frozen=True, kw_only=True)
class LabelOptions:
    """Where the labels are."""

    labels: Annotated[
        str | None,
        Option("Polygons, points, a CSV of coordinates or a label raster.", "FILE", is_path=True),
    ] = None
    field: Annotated[str | None, Option("The field or column that holds the class.", "NAME")] = None
    layer: Annotated[
        str | None, Option("The layer, if the labels' file has several; or `all`.", "NAME")
    ] = None
    labels_crs: Annotated[
        str | None, Option("The labels' CRS, if it is missing or wrong.", "CRS")
    ] = None


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    """Where a training scene's images are."""

    image: Annotated[
        Paths,
        Option("A raster, directory, product or STAC Item.", "FILE", repeatable=True, is_path=True),
    ] = ()
    stac: _StacSearch = None

    @property
    def images(self) -> tuple[str, ...]:
        """`image` as a tuple."""
        return to_tuple(self.image)


# A dataclass lists the fields of its last base first, and `--help` follows that order.
@dataclass(frozen=True, kw_only=True)
class SceneOptions(ReadOptions, LabelOptions, ImageOptions):
    """One labelled scene, and how to read it."""


@dataclass(frozen=True, kw_only=True)
class SourceOptions(SceneOptions):
    """Where training samples come from: one scene, several, or a table."""

    scenes: Annotated[
        tuple[SceneOptions, ...], Option("Several scenes, instead of `image`.", file_only=True)
    ] = ()
    table: Annotated[
        str | None, Option("A CSV or Parquet file, directory or URL.", "FILE", is_path=True)
    ] = None
    features: Annotated[tuple[str, ...] | None, Option("The table's columns to use.", "LIST")] = (
        None
    )
    group: Annotated[
        str | None, Option("A column whose equal rows are validated together.", "NAME")
    ] = None
    max_samples: Annotated[
        Annotated[int, Meta(ge=100, le=10_000_000)] | None,
        Option("Draw at most about this many samples.", "N"),
    ] = None

    def get_scenes(self) -> list[SceneOptions]:
        """Return the scenes, each inheriting its unset options from this section; none for a table.

        Raises `InputError` unless there is exactly one kind of source.
        """
        sources = {
            "image": self.image,
            "stac": self.stac and not self.scenes,  # beside `scenes`, it is only their default
            "scenes": self.scenes,
            "table": self.table,
        }
        source_keys = [key for key, value in sources.items() if value]
        if len(source_keys) != 1:
            raise InputError(
                "training needs one of image (with labels), stac, scenes or table; "
                f"got {' and '.join(source_keys) or 'none'}"
            )
        if self.table:
            return []
        if self.features or self.group:
            raise InputError("features and group apply to tables; a scene has bands and polygons")
        scenes = [self._fill_defaults(scene) for scene in self.scenes] or [self]
        if not all((scene.image or scene.stac) and scene.labels for scene in scenes):
            raise InputError("training on a scene needs both image and labels")
        return scenes

    def _fill_defaults(self, scene: SceneOptions) -> SceneOptions:
        """Return `scene` with this section's value for each option that is None."""
        unset = [member.name for member in fields(scene) if getattr(scene, member.name) is None]
        return replace(scene, **{name: getattr(self, name) for name in unset})


# Training


@dataclass(frozen=True, kw_only=True)
class SvmOptions:
    """The SVM's hyperparameters."""

    kernel: Annotated[Literal["auto", KernelName], Option("auto, rbf or laplacian.", "K")] = "auto"
    C: Annotated[Positive | Auto, Option("The SVM's penalty.", "C")] = "auto"
    gamma: Annotated[
        Positive | Auto, Option("The kernel's gamma, on standardised features.", "G")
    ] = "auto"
    standardize: Annotated[bool, Option("Scale each feature to unit variance.")] = True
    class_weight: Annotated[
        Literal["balanced"] | dict[str, Positive] | None,
        Option("`balanced`, or CLASS=WEIGHT,CLASS=WEIGHT.", "W"),
    ] = None
    seed: Seed = 0


@dataclass(frozen=True, kw_only=True)
class ModelOptions(SvmOptions):
    """The hyperparameters of the SVM and of its compression."""

    method: Annotated[Method, Option("refined, direct, qp or fixed_point.", "M")] = "refined"
    prototypes: Annotated[
        Annotated[int, Meta(ge=1, le=1000)] | Auto,
        Option("The prototype count for each decision.", "K"),
    ] = "auto"
    tolerance: Annotated[
        Fraction, Option("The accuracy that `--prototypes auto` may lose.", "T")
    ] = 0.005

    def __post_init__(self) -> None:
        if self.kernel == "laplacian" and self.method in ("direct", "fixed_point"):
            raise InputError(
                f"method {self.method} follows from the derivative of the Gaussian kernel, so it "
                "cannot compress a laplacian one; use method qp or refined, or kernel rbf"
            )
        if self.method != "refined" and self.prototypes not in ("auto", 2):
            raise InputError(
                f"prototypes: method {self.method} has 2 for each decision, not "
                f"{self.prototypes}; use method refined for another number"
            )


@dataclass(frozen=True, kw_only=True)
class SubsetOptions(SvmOptions):
    """How a reduced training set is selected."""

    selector: Annotated[Selector, Option("nsvm, greedy_kpca or kpca.", "S")] = "nsvm"
    size: Annotated[
        Annotated[int, Meta(ge=1, le=10_000)] | None,
        Option("How many rows the kernel PCA selectors keep.", "N"),
    ] = None

    def __post_init__(self) -> None:
        if self.selector == "nsvm" and self.size is not None:
            raise InputError(
                f"size is {self.size}, but the SVM decides how many rows nsvm keeps; leave size out"
            )


# Commands


@dataclass(frozen=True, kw_only=True)
class TrainOptions(ModelOptions, SourceOptions):
    """The options of `leansvm train`, and a job's `train` section."""

    classes: _ClassStyles = field(default_factory=dict)
    report: Annotated[bool, Option("Write an HTML report.")] = True


@dataclass(frozen=True, kw_only=True)
class ReduceOptions(SubsetOptions, SourceOptions):
    """The options of `leansvm reduce`."""


@dataclass(frozen=True, kw_only=True)
class AssessOptions(LabelOptions):
    """The options of `leansvm assess`."""

    probability_sample: Annotated[
        bool, Option("The labels are a random sample: estimate areas too.")
    ] = False
    recode: Annotated[
        dict[str, str],
        Option("Count a reference label as a class.", "LABEL=CLASS", repeatable=True),
    ] = field(default_factory=dict)
    column: Annotated[str, Option("The table's column of predictions.", "NAME")] = "predicted"
    decimal: _DecimalMark = None


@dataclass(frozen=True, kw_only=True)
class SampleOptions:
    """The options of `leansvm sample`."""

    count: Annotated[int, Meta(ge=1, le=1_000_000), Option("How many points to draw.", "N")]
    seed: Seed = 0


@dataclass(frozen=True, kw_only=True)
class ClassifyOptions(ReadOptions):
    """The options of `leansvm classify`: how to read one input, and what to write for it."""

    confidence: Annotated[bool, Option("Also write each pixel's confidence, in percent.")] = False
    novelty: Annotated[bool, Option("Also mark the pixels that are unlike every class.")] = False
    probabilities: Annotated[bool, Option("Also write each class's probability, in percent.")] = (
        False
    )
    priors: Annotated[
        dict[str, Annotated[float, Meta(gt=0, lt=1)]],
        Option("A class's prior probability.", "CLASS=FRACTION", flag="prior", repeatable=True),
    ] = field(default_factory=dict)
    smooth: Annotated[
        Literal[3, 5, 7, 9, 11, 13, 15] | None,
        Option("Smooth probabilities in a window, preserving edges.", "SIZE", scenes_only=True),
    ] = None
    majority: Annotated[
        Literal[3, 5, 7, 9] | None,
        Option("Filter the map in windows of 3, 5, 7 or 9 pixels.", "SIZE", scenes_only=True),
    ] = None
    min_patch: Annotated[
        Annotated[int, Meta(ge=1, le=10_000)] | None,
        Option("Merge smaller patches into their surroundings.", "PIXELS", scenes_only=True),
    ] = None
    quicklook: Annotated[bool, Option("Also draw a PNG with a legend and class areas.")] = False
    classes: _ClassStyles = field(default_factory=dict)
    column: Annotated[str, Option("The table's new column.", "NAME")] = "predicted"
    allow_drift: Annotated[bool, Option("Classify even if the drift check fails.")] = False
    chunk_size: Annotated[
        Annotated[int, Meta(ge=16, le=16_384)] | None,
        Option("The side length of a scene's chunks.", "PIXELS"),
    ] = None
    chunk_rows: Annotated[Count | None, Option("The row count of a table's chunks.", "ROWS")] = None


@dataclass(frozen=True, kw_only=True)
class ClassifySection(ClassifyOptions):
    """A job's `classify` section, which also names the inputs and their outputs."""

    inputs: Annotated[
        Paths, Option("Files, directories, products, STAC Items or globs.", is_path=True)
    ] = ()
    stac: _StacSearch = None
    output: Annotated[
        str,
        Option("Each input's output.", is_path=True, is_template=True, keeps_trailing_slash=True),
    ] = "out/{name}.tif"


# Clusters and jobs


@dataclass(frozen=True, kw_only=True)
class TlsOptions:
    """The client's TLS files for a running cluster."""

    ca_file: Annotated[
        str | None, Option("The cluster's certificate authority.", "FILE", is_path=True)
    ] = None
    cert: Annotated[str | None, Option("This client's certificate.", "FILE", is_path=True)] = None
    key: Annotated[str | None, Option("This client's key.", "FILE", is_path=True)] = None


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    """Where tasks run: by default, on threads of this process."""

    workers: Annotated[
        Annotated[int, Meta(ge=1, le=10_000)] | None,
        Option("Start N local Dask processes instead of threads.", "N"),
    ] = None
    max_workers: Annotated[
        Annotated[int, Meta(ge=1, le=100_000)] | None,
        Option("Scale a `class` adaptively, up to this many workers.", file_only=True),
    ] = None
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=1_024)] | None,
        Option("Threads in this process, or in each local worker.", "N"),
    ] = None
    dashboard: Annotated[
        Annotated[int, Meta(ge=0, le=65_535)] | None,
        Option("Serve the local workers' Dask dashboard on 127.0.0.1:PORT.", "PORT"),
    ] = None
    scheduler: Annotated[str | None, Option("Use a running Dask cluster.", "ADDRESS")] = None
    tls: Annotated[TlsOptions | None, Option("The TLS files for `scheduler`.")] = None
    class_: Annotated[
        str | None, Option("The dotted name of a Dask cluster class to start.", file_only=True)
    ] = None
    options: Annotated[dict[str, Any], Option("The arguments of `class`.", file_only=True)] = field(
        default_factory=dict
    )
    timeout: Annotated[
        Positive | None, Option("How long to wait for a scheduler or workers.", "SECONDS")
    ] = None

    def __post_init__(self) -> None:
        if self.scheduler and (self.workers or self.threads or self.class_):
            raise InputError(
                f"cluster.scheduler is {self.scheduler}, a running cluster that is used as it is; "
                "leave out workers, threads and class"
            )
        if self.scheduler == "":
            raise InputError("cluster.scheduler is empty; give an address, or leave it out")
        if self.class_ and self.threads:
            raise InputError(
                f"cluster.threads is for local workers; configure {self.class_} in cluster.options"
            )
        if self.dashboard is not None and (self.class_ or not self.workers):
            raise InputError(
                f"cluster.dashboard is {self.dashboard}, but only local workers serve a dashboard; "
                "set cluster.workers, without scheduler or class"
            )
        if self.max_workers and not self.class_:
            raise InputError("cluster.max_workers needs cluster.class")
        if self.tls and not self.scheduler:
            raise InputError("cluster.tls needs cluster.scheduler")
        if self.options and not self.class_:
            raise InputError("cluster.options needs cluster.class")


@dataclass(frozen=True, kw_only=True)
class JobConfig:
    """The contents of a job file."""

    model: Annotated[str, Option("The model file.", is_path=True)] = "out/model.json"
    train: Annotated[TrainOptions | None, Option("How to train the model.")] = None
    classify: Annotated[ClassifySection | None, Option("What to classify.")] = None
    cluster: Annotated[ClusterOptions, Option("Where tasks run.")] = field(
        default_factory=ClusterOptions
    )
    overwrite: Annotated[bool, Option("Replace files that leansvm did not write.")] = False
