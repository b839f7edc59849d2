"""How many tokens a model makes of an image, from its size alone. This needs no torch or Django.

A chat template writes one placeholder token for an image, which the model's processor widens. Each
class here is one rule for that, and a revision stores its rule's settings as JSON.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import msgspec

Size = tuple[int, int]  # Width and height, in pixels.
Settings = Mapping[str, Any]


class Rule(msgspec.Struct, frozen=True, kw_only=True, tag=str.lower):
    is_exact: ClassVar[bool] = True
    longest_side: int = 2048

    def tokens(self, width: int, height: int) -> int:
        """The tokens that take the place of the placeholder."""
        raise NotImplementedError

    def fit(self, width: int, height: int) -> Size:
        """The size at which to store an image: no larger than the model has use for."""
        ratio = max(1, max(width, height) / self.longest_side)
        return max(1, math.floor(width / ratio)), max(1, math.floor(height / ratio))

    def __str__(self) -> str:
        return f"sees images, counted {'exactly' if self.is_exact else 'by an upper bound'}"


class Tiles(Rule, frozen=True, kw_only=True):
    """Idefics3, SmolVLM: scaled up or down, cut into tiles, and followed by the whole picture."""

    tile_side: int
    tile_tokens: int  # With its markers.
    overview_tokens: int  # Of the whole picture, with its markers.
    last_break_tokens: int  # A row ends with one line break, and the last row with two.

    def tokens(self, width: int, height: int) -> int:
        columns, rows = (math.ceil(side / self.tile_side) for side in self._scaled(width, height))
        if rows * columns == 1:
            return self.overview_tokens
        breaks = rows - 1 + self.last_break_tokens
        return rows * columns * self.tile_tokens + breaks + self.overview_tokens

    def fit(self, width: int, height: int) -> Size:
        is_larger = max(width, height) > self.longest_side
        return self._scaled(width, height) if is_larger else (width, height)

    def _scaled(self, width: int, height: int) -> Size:
        longer, aspect = self.longest_side, width / height
        shorter = int(longer / aspect if width >= height else longer * aspect)
        shorter = max(1, shorter + shorter % 2)
        return (longer, shorter) if width >= height else (shorter, longer)


class Patches(Rule, frozen=True, kw_only=True):
    """Qwen2-VL and later: a token for each square, once the area is within the model's range."""

    MAX_ASPECT: ClassVar[int] = 200
    side: int
    min_pixels: int
    max_pixels: int

    def tokens(self, width: int, height: int) -> int:
        return math.prod(self._grid(width, height))

    def fit(self, width: int, height: int) -> Size:
        # The processor refuses a thinner image, so such a one is stretched.
        least = math.ceil(max(width, height) / self.MAX_ASPECT)
        width, height = max(width, least), max(height, least)
        if width * height <= self.max_pixels:
            return width, height
        columns, rows = self._grid(width, height)
        longest = self.MAX_ASPECT * min(columns, rows)
        return min(columns, longest) * self.side, min(rows, longest) * self.side

    def _grid(self, width: int, height: int) -> Size:
        side, sides = self.side, (width, height)
        columns, rows = (round(each / side) for each in sides)
        if columns * rows * side**2 > self.max_pixels:
            shrink = math.sqrt(width * height / self.max_pixels)
            columns, rows = (max(1, math.floor(each / shrink / side)) for each in sides)
        elif columns * rows * side**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (width * height))
            columns, rows = (math.ceil(each * grow / side) for each in sides)
        return columns, rows


class Rows(Rule, frozen=True, kw_only=True):
    """Pixtral, Mistral 3: a token for each square, and one that ends each row."""

    side: int

    def tokens(self, width: int, height: int) -> int:
        columns, rows = (math.ceil(each / self.side) for each in self.fit(width, height))
        return (columns + 1) * rows


class Grids(Rule, frozen=True, kw_only=True):
    """InternVL: the grid of tiles that is nearest in shape, a thumbnail, and two markers."""

    tile_side: int
    tile_tokens: int
    max_tiles: int

    def tokens(self, width: int, height: int) -> int:
        counts = range(1, self.max_tiles + 1)
        grids = [(c, r) for c in counts for r in counts if c * r <= self.max_tiles]
        errors = {grid: abs(width / height - grid[0] / grid[1]) for grid in grids}
        nearest = sorted(c * r for (c, r), e in errors.items() if e == min(errors.values()))
        # Among grids of one shape, the largest that the image would more than half fill.
        filled = (n for n in nearest if 2 * width * height > n * self.tile_side**2)
        tiles = max(filled, default=nearest[0])
        return (tiles + (tiles > 1)) * self.tile_tokens + 2


class Fixed(Rule, frozen=True, kw_only=True):
    """LLaVA 1.5, Gemma 3: the same tokens for any image."""

    count: int

    def tokens(self, width: int, height: int) -> int:
        return self.count


class Bounded(Fixed, frozen=True, kw_only=True):
    """Any other model: the most tokens that an image can take."""

    is_exact: ClassVar[bool] = False


Vision = Tiles | Patches | Rows | Grids | Fixed | Bounded

# A token for every 14 pixels squared, which is the finest in use, and room for markers.
_UNKNOWN = Bounded(longest_side=1792, count=(1792 // 14) ** 2 + 256)
_VISION_KEYS = ("vision_config", "visual", "vision_tower", "mm_vision_tower", "vision_encoder")


def vision_of(config: Settings, processor: Settings, count: Callable[[str], int]) -> Vision | None:
    """A model's rule, or None if it cannot see. `count` gives the tokens of a text."""
    if not any(map(config.get, (*_VISION_KEYS, "img_processor"))) and not (
        processor.get("image_processor_type") and config.get("auto_map")
    ):
        return None
    try:
        rule = _known_rule(config, processor, count) or _UNKNOWN
        return msgspec.convert(msgspec.to_builtins(rule), Vision)  # type: ignore[no-any-return]
    except (LookupError, TypeError, ArithmeticError, AttributeError, msgspec.ValidationError):
        return _UNKNOWN  # The family is known, but its files do not have the usual settings.


def _known_rule(config: Settings, processor: Settings, count: Callable[[str], int]) -> Rule | None:
    kind, encoder = str(config.get("model_type")), config.get("vision_config") or {}
    if kind in ("idefics3", "smolvlm"):
        return _tiles(processor, count)
    if str(processor.get("image_processor_type")).startswith(("Qwen2VL", "Qwen2_5_VL")):
        return _patches(processor)
    if encoder.get("model_type") == "pixtral":
        side = encoder["patch_size"] * config.get("spatial_merge_size", 1)
        return Rows(longest_side=encoder["image_size"], side=side)
    match kind:
        case "internvl_chat" if config["dynamic_image_size"] and config["use_thumbnail"]:
            side, most = encoder["image_size"], config["max_dynamic_patch"]
            tokens = int((side // encoder["patch_size"] * config["downsample_ratio"]) ** 2)
            return Grids(longest_side=4096, tile_side=side, tile_tokens=tokens, max_tiles=most)
        case "llava" if encoder["model_type"] == "clip_vision_model":
            has_class_token = config.get("vision_feature_select_strategy") == "full"
            patches = (encoder["image_size"] // encoder["patch_size"]) ** 2
            return Fixed(count=patches + has_class_token)
        case "gemma3" if not processor.get("do_pan_and_scan"):
            return Fixed(count=config.get("mm_tokens_per_image", 256) + 4)
        case "gemma4":
            return Bounded(count=processor.get("max_soft_tokens", 280) + 8)
        case "llama4":  # Tiles of 144 tokens and a separator, and one for the whole picture.
            return Bounded(count=(processor.get("max_patches", 16) + 1) * 145 + 8)
    return None


def _tiles(processor: Settings, count: Callable[[str], int]) -> Rule:
    tokens, tile_side = processor["image_seq_len"], processor["max_image_size"]["longest_edge"]
    is_split = processor.get("do_image_splitting", True)
    return Tiles(
        longest_side=min(4096, processor["size"]["longest_edge"]) if is_split else tile_side,
        tile_side=tile_side,
        tile_tokens=1 + count("<row_1_col_1>") + tokens,
        overview_tokens=2 + count("<global-img>") + tokens,
        last_break_tokens=count("\n\n"),
    )


def _patches(processor: Settings) -> Rule:
    size = processor.get("size") or {}
    return Patches(
        side=processor.get("patch_size", 14) * processor.get("merge_size", 2),
        min_pixels=processor.get("min_pixels") or size["shortest_edge"],
        max_pixels=processor.get("max_pixels") or size["longest_edge"],
    )
