"""Rewrite the generated tables of the docs from the code; with --check, only compare them.

Counting operations takes a minute, so --check and --keep-flops count only those of new models.
"""

import re
import sys
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

import lfzoo
from lfzoo.weights import cards
from lfzoo.weights.tags import list_tags

ROOT = Path(__file__).resolve().parents[1]

GRID = "9\N{MULTIPLICATION SIGN}9 views"
# The family, its architectures' pattern, an example, its page and its input.
FAMILIES = [
    (
        "LF-Prism",
        "lf_prism_*",
        "lf_prism_vits",
        "lf_prism.md",
        "Any grid, a stereo pair or a photo",
    ),
    ("LF-IENet", "lf_ienet?_*", "lf_ienet3_hr48", "lf_ienet.md", GRID),
    ("LF-IENet++", "lf_ienetpp*", "lf_ienetpp3_hr48", "lf_ienet.md", GRID),
    ("CMNeXt", "cmnext*", "cmnext8_b4", "cmnext.md", f"{GRID} or a photo"),
    ("OAFuser", "oafuser*", "oafuser9_b4", "cmnext.md#oafuser", GRID),
    ("LFRSNet", "lfrsnet_*", "lfrsnet_res50", "lfrsnet.md", GRID),
    ("PSPNet", "pspnet_*", "pspnet_lf_res101", "lfrsnet.md#baselines", f"{GRID} or a photo"),
    ("OCR", "ocr_*", "ocr_lf_hr48", "lfrsnet.md#baselines", f"{GRID} or a photo"),
]


def format_family_table() -> str:
    """Return the README's table, with one row for each family."""
    unlisted_names = set(lfzoo.list_models())
    rows = []
    for family, pattern, example, page, input_description in FAMILIES:
        names = lfzoo.list_models(pattern)
        unlisted_names -= set(names)
        tags = [tag for name in names for tag in list_tags(name)]
        sources = {"lfzoo's" if tag.measured else "the authors'" for tag in tags}
        weights = " and ".join(sorted(sources)) or "none"
        rows.append([f"[{family}](docs/{page})", f"`{example}`", input_description, weights])
    if unlisted_names:
        sys.exit(f"add the family of {sorted(unlisted_names)} to FAMILIES in docs/update_tables.py")
    return cards.format_table(["Family", "Example", "Input", "Weights"], rows)


@torch.no_grad()
def create_model_row(name: str, cached_gflops: str | None) -> list[object]:
    """Return the cells of the architecture `name` in the table of docs/models.md."""
    gflops = cached_gflops
    with torch.device("meta"):
        model = lfzoo.create_model(name).to("meta").eval()
        if gflops is None:
            with FlopCounterMode(display=False) as counter:
                model(torch.empty(1, 9, 9, 3, 480, 640), torch.empty(1, 480, 640))
            gflops = f"{counter.get_total_flops() / 1e9:,.0f}"
    view_count = f"1 to {len(model.views)}" if model.any_grid else len(model.views)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    tag_names = ", ".join(f"`.{tag.tag}`" for tag in list_tags(name)) or "none"
    return [f"`{name}`", view_count, f"{parameter_count / 1e6:.1f} M", gflops, tag_names]


def format_model_table(keep_flops: bool) -> str:
    """Return the table of docs/models.md. With `keep_flops`, its current counts are reused."""
    text = (ROOT / "docs" / "models.md").read_text("utf-8") if keep_flops else ""
    gflops = dict(re.findall(r"^\| `(\w+)` \|.* M \| ([\d,]+) \|", text, re.MULTILINE))
    rows = (create_model_row(name, gflops.get(name)) for name in lfzoo.list_models())
    return cards.format_table(["Model", "Views", "Parameters", "GFLOPs", "Weights"], rows)


def format_card_tables() -> dict[str, str]:
    """Return the tables of MODEL_CARD.md by marker."""
    tags = [tag for name in lfzoo.list_models() for tag in list_tags(name)]
    measured_tags = [tag for tag in tags if tag.measured]
    tables = {
        "our tags": cards.format_score_table(measured_tags),
        "classes": cards.format_class_table(measured_tags),
        "closeups": cards.format_class_table(measured_tags, use_closeups=True),
        "terms": cards.format_terms_table(tags),
        "citations": cards.format_citations(tags),
    }
    for split in ("test", "validation"):
        reported_tags = [tag for tag in tags if not tag.measured and tag.split == split]
        tables[f"{split} scores"] = cards.format_score_table(reported_tags)
    return tables


def main(check: bool, keep_flops: bool) -> None:
    tables_by_file = {
        "docs/models.md": {"models": format_model_table(keep_flops or check)},
        "MODEL_CARD.md": format_card_tables(),
        "README.md": {"families": format_family_table()},
    }
    for file_name, tables in tables_by_file.items():
        path = ROOT / file_name
        for marker, table in tables.items():
            prefix, start, rest = path.read_text("utf-8").partition(f"<!-- table: {marker} -->\n")
            current_table, end, suffix = rest.partition("<!-- end -->")
            if not end:
                sys.exit(f"{file_name} lacks <!-- table: {marker} --> or its <!-- end -->")
            if current_table == f"{table}\n":
                continue
            if check:
                sys.exit(
                    f"table '{marker}' in {file_name} is stale; run python docs/update_tables.py"
                )
            path.write_text(f"{prefix}{start}{table}\n{end}{suffix}", "utf-8")


if __name__ == "__main__":
    main(check="--check" in sys.argv, keep_flops="--keep-flops" in sys.argv)
