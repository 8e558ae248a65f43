"""Request fields, including rembg's, and their conversion to prompts and render options."""

from difflib import get_close_matches
from enum import IntEnum
from functools import partial
from math import hypot
from operator import add
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, Json, PrivateAttr, ValidationError, WithJsonSchema
from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from wigseg.checkpoints.model_names import INCLUDED_MODELS
from wigseg.errors import WigsegError, escape_control_characters
from wigseg.io.encoders import DEFAULT_QUALITY
from wigseg.rendering.options import FORMATS, Background, RenderOptions
from wigseg.selection import Correction, Prompt
from wigseg.selection.prompt import BoxCoordinates, Point

REPEATABLE_FIELDS = ("point", "exclude")
MAX_POINT_COUNT = 200  # Each can cost a SAM forward pass, which blocks all other requests.
MAX_BOX_COUNT = 20  # Each can cost an image embedding.
MAX_CORRECTION_COUNT = 500
MAX_REPORTED_FIELDS, MAX_REPORTED_NAME_LENGTH = 12, 30  # Proxies limit the size of headers.


class Upload(BaseModel):
    name: str  # Used only in error messages.
    content: bytes


def _split_list(text: Any) -> Any:
    return text.strip("[]() ").split(",") if isinstance(text, str) else text


def _require_upload(value: Any) -> Any:
    if not isinstance(value, Upload):
        raise ValueError("expected a file upload. This server fetches no URLs and reads no paths")
    return value


_STRING_SCHEMA = WithJsonSchema({"type": "string"})
_BINARY_SCHEMA = WithJsonSchema({"type": "string", "format": "binary"})
FileField = Annotated[Upload, BeforeValidator(_require_upload), _BINARY_SCHEMA]
NumberList = Annotated[list[float], BeforeValidator(_split_list), _STRING_SCHEMA]


class _PointLabel(IntEnum):
    """SAM's point labels."""

    PADDING, EXCLUDE, INCLUDE, TOP_LEFT, BOTTOM_RIGHT = range(-1, 4)


class _SamPromptItem(BaseModel):
    type: Literal["point", "rectangle"]
    data: list[float]
    label: int = _PointLabel.INCLUDE


class _CorrectionItem(BaseModel, extra="forbid"):
    tool: str
    points: list[Any]
    radius: float | None = None


class _RembgExtras(BaseModel, extra="allow"):
    sam_prompt: list[_SamPromptItem] = []


def _group_sam_prompt(items: list[_SamPromptItem]) -> tuple[list[list[float]], ...]:
    """Split rembg's `sam_prompt` into boxes, foreground points and background points."""
    points: dict[int, list[list[float]]] = {label: [] for label in _PointLabel}
    for item in (item for item in items if item.type == "point"):
        if item.label not in points:
            raise WigsegError(f"The label of a point in sam_prompt must be from -1 to 3, not {item.label}")
        points[item.label].append(item.data)
    if len(points[_PointLabel.TOP_LEFT]) != len(points[_PointLabel.BOTTOM_RIGHT]):
        raise WigsegError("In sam_prompt, each point with label 2 needs its opposite corner, with label 3")
    boxes = [item.data for item in items if item.type == "rectangle"]
    boxes += map(add, points[_PointLabel.TOP_LEFT], points[_PointLabel.BOTTOM_RIGHT])
    return boxes, points[_PointLabel.INCLUDE], points[_PointLabel.EXCLUDE]


def _measure_distance(point: Point, box: BoxCoordinates) -> float:
    """Return the distance from `point` to `box`, which is 0 inside it."""
    (x, y), (x0, y0, x1, y1) = point, box
    return hypot(max(x0 - x, x - x1, 0), max(y0 - y, y - y1, 0))


class RequestFields(BaseModel):
    _unknown_names: list[str] = PrivateAttr(default_factory=list)

    def list_ignored_fields(self) -> list[str]:
        return list(self._unknown_names)

    def describe_ignored_fields(self) -> str | None:
        names = [
            escape_control_characters(name)[:MAX_REPORTED_NAME_LENGTH]
            for name in dict.fromkeys(self.list_ignored_fields())
        ]
        return f"ignored fields: {', '.join(names[:MAX_REPORTED_FIELDS])}" if names else None


class ImageFields(RequestFields):
    file: FileField = Field(description="The input image.")


class PromptFields(RequestFields):
    box: NumberList | None = Field(None, description="`X0,Y0,X1,Y1` around the object, after EXIF rotation.")
    point: list[NumberList] = Field([], description="A foreground point, `X,Y`. Repeatable.")
    exclude: list[NumberList] = Field([], description="A background point, `X,Y`. Repeatable.")
    phrase: str | None = Field(None, description="A text prompt in English.")
    add: bool = Field(False, description="Points only add to, and remove from, the mask without them.")
    corrections: Annotated[Json[list[_CorrectionItem]], _STRING_SCHEMA] | None = Field(
        None, description='Clicks and brush strokes, as JSON: `[{"tool": "add", "points": [[X, Y]]}]`.'
    )
    model: str | None = Field(
        None, description=f"One of {', '.join(INCLUDED_MODELS)}. From rembg, `sam` enables `extras`."
    )
    extras: Annotated[Json[_RembgExtras], _STRING_SCHEMA] | None = Field(
        None, description="From rembg: JSON whose `sam_prompt` lists points and boxes."
    )

    def list_ignored_fields(self) -> list[str]:
        names = ["model"] if self.model not in (None, "sam", *INCLUDED_MODELS) else []
        if self.extras:
            names += ["extras.sam_prompt"] if self.extras.sam_prompt and self.model != "sam" else []
            names += [f"extras.{name}" for name in self.extras.model_extra or ()]
        return names + super().list_ignored_fields()

    def build_corrections(self, shape: tuple[int, int]) -> list[Correction]:
        """Return the corrections, validated against `shape` (H, W)."""
        corrections = [Correction(**dict(item)) for item in self.corrections or ()]
        if len(corrections) > MAX_CORRECTION_COUNT:
            raise WigsegError(f"Expected {MAX_CORRECTION_COUNT} corrections at most, not {len(corrections)}")
        for correction in corrections:
            correction.validate_bounds(shape)
        return corrections

    def build_prompts(self, shape: tuple[int, int]) -> list[Prompt]:
        """Return one prompt per box, or one without a box, validated against `shape` (H, W)."""
        boxes, points, exclude = _group_sam_prompt(
            self.extras.sam_prompt if self.extras and self.model == "sam" else []
        )
        boxes += [self.box] if self.box else []
        if len(boxes) > MAX_BOX_COUNT:
            raise WigsegError(f"Expected {MAX_BOX_COUNT} boxes at most, not {len(boxes)}")
        points, exclude = self.point + points, self.exclude + exclude
        if (point_count := len(points) + len(exclude)) > MAX_POINT_COUNT:
            raise WigsegError(f"Expected {MAX_POINT_COUNT} points at most, not {point_count}")
        shared_prompt = Prompt(None, points, exclude, self.phrase)
        if self.model == "sam" and not (shared_prompt or boxes or getattr(self, "mask", None)):
            shared_prompt = Prompt(points=(shape[1] // 2, shape[0] // 2))
        points_by_box: dict[BoxCoordinates, list[Point]] = {
            box: [] for data in boxes if (box := Prompt(data).box)
        }
        for point in shared_prompt.points if points_by_box else ():
            points_by_box[min(points_by_box, key=partial(_measure_distance, point))].append(point)
        prompts = [
            Prompt(box, box_points, shared_prompt.exclude, shared_prompt.phrase)
            for box, box_points in points_by_box.items()
        ]
        for prompt in (shared_prompt, *prompts):
            prompt.validate_bounds(shape)
        return prompts or [shared_prompt]


class ResultFields(PromptFields):
    format: str | None = Field(None, description=f"One of {', '.join(FORMATS)}. By default, cutout.")
    background: Annotated[Upload | str, _STRING_SCHEMA] | None = Field(
        None, description="A CSS color, `blur`, or an uploaded image."
    )
    crop: str | None = Field(
        None, description="Crop to the object: `true`, or a margin such as `20` or `5%`."
    )
    type: str = Field("png", description="png, webp, jpeg or tiff.")
    quality: int = Field(DEFAULT_QUALITY, description="From 1 to 100, for JPEG and WebP.")
    size: str | None = Field(None, description="Scale and center the object on a canvas of `WxH` pixels.")
    shadow: str | None = Field(
        None, description="`drop` adds a contact shadow. `original` keeps the one on a plain backdrop."
    )
    keep: str | None = Field(None, description="`largest` removes all objects but the largest.")
    keep_metadata: bool = Field(False, description="Copy the creator, copyright and caption.")
    mask: FileField | None = Field(None, description="A coarse mask whose boundary is refined.")
    om: bool = Field(False, description="From rembg: return only the mask.")
    ppm: bool = Field(False, description="From rembg: binarize the mask.")
    bgc: Annotated[tuple[int, ...], BeforeValidator(_split_list), _STRING_SCHEMA] | None = Field(
        None, description="From rembg: the background color, `R,G,B,A`."
    )

    def list_ignored_fields(self) -> list[str]:
        names = ["bgc"] if self.bgc and self.om else []
        names += ["ppm"] if self.ppm and not (self.om or self.format == "mask") else []
        return names + super().list_ignored_fields()

    def build_render_options(self, background: Background | None) -> RenderOptions:
        """`background` is the value of that field, with an uploaded image already decoded."""
        if self.om and self.format not in (None, "mask"):
            raise WigsegError(f"om=true conflicts with format={self.format!r}")
        if self.bgc and background is not None:
            raise WigsegError("Set bgc or background, not both")
        if self.bgc and not self.om:  # rembg's clients also send bgc with om, where it has no effect.
            background = self.bgc
        crop = {"true": True, "false": None}.get(str(self.crop).lower(), self.crop)
        return RenderOptions(
            "mask" if self.om else self.format or "cutout",
            background,
            crop,
            self.type,
            self.quality,
            self.size,
            self.shadow,
            self.keep,
            self.keep_metadata,
        )


class RemoveFields(ResultFields, ImageFields):
    pass


class _InMemoryParser(MultiPartParser):
    spool_max_size = 0  # No limit. Starlette would spool files above 1 MB to disk.


async def _read_form(request: Request) -> FormData:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return await request.form()
    try:
        return await _InMemoryParser(request.headers, request.stream(), max_files=3).parse()
    except (MultiPartException, FormParserError) as error:
        raise WigsegError(f"The multipart form cannot be parsed: {error}") from error


async def read_fields[Fields: RequestFields](request: Request, fields_type: type[Fields]) -> Fields:
    """Parse the form and the query. As in rembg, the form takes precedence and empty fields are ignored."""
    values: dict[str, Any] = {}
    unknown_names = []
    form = await _read_form(request)
    form_names = {name for name, value in form.multi_items() if value and name not in REPEATABLE_FIELDS}
    query = [(name, value) for name, value in request.query_params.multi_items() if name not in form_names]
    for name, value in [*query, *form.multi_items()]:
        field_value: str | Upload | None
        if isinstance(value, UploadFile):
            field_value = Upload(
                name=escape_control_characters(value.filename or name)[-200:], content=await value.read()
            )
            field_value = field_value if value.filename or value.size else None
            await value.close()
        else:
            field_value = value
        if name not in fields_type.model_fields:
            # Unknown fields are ignored, since rembg's clients send many. Probable typos are rejected.
            if suggestions := get_close_matches(
                name, fields_type.model_fields.keys() - {"model"}, 1, cutoff=0.85
            ):
                raise WigsegError(f"Unknown field {name}. Did you mean {suggestions[0]}?")
            unknown_names += [name] if field_value else []
        elif field_value and name in REPEATABLE_FIELDS:
            values.setdefault(name, []).append(field_value)
        elif field_value and values.setdefault(name, field_value) != field_value:
            raise WigsegError(f"The field {name} has two different values")
    try:
        fields = fields_type.model_validate(values)
    except ValidationError as error:
        first_error = error.errors()[0]
        if first_error["type"] == "missing" and len(first_error["loc"]) == 1:
            raise WigsegError("Send the image as the field 'file' of a multipart form") from None
        raise WigsegError(
            f"{first_error['loc'][0]}: {first_error['msg'].removeprefix('Value error, ')}"
        ) from None
    fields._unknown_names = unknown_names
    return fields


def build_openapi_request_body(fields_type: type[BaseModel]) -> dict[str, Any]:
    """Return the OpenAPI description of a multipart form with the fields of `fields_type`."""
    schema = fields_type.model_json_schema()
    for field in schema["properties"].values():
        field |= field.pop("anyOf", [{}])[0]  # Form fields cannot be null.
        field.pop("title", None)
        if field.get("type") == "string" and field.get("default") is None:
            field["default"] = ""  # Otherwise Swagger UI fills in the placeholder 'string'.
    return {"requestBody": {"content": {"multipart/form-data": {"schema": schema}}}}
