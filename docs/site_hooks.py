"""MkDocs hooks. Pages link to each other as in the repository, also out of docs/.

These bring the README, the model card and the examples into the site, and point the links there.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = [f"examples/{file.name}" for file in sorted((ROOT / "examples").glob("*.*"))]
SITE_PATHS = {
    "README.md": "index.md",
    **{path: path for path in ("MODEL_CARD.md", "LICENSE", *EXAMPLES)},
}
RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path, site_path in SITE_PATHS.items():
        files.append(File.generated(config, site_path, abs_src_path=str(ROOT / path)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    source = Path(page.file.abs_src_path or "").resolve().relative_to(ROOT)

    def rewrite_link(link: re.Match[str]) -> str:
        target = posixpath.normpath((source.parent / link[0]).as_posix())
        site_path = SITE_PATHS.get(target, target.removeprefix("docs/"))
        return posixpath.relpath(site_path, posixpath.dirname(page.file.src_uri) or ".")

    # Every second chunk is a code block.
    chunks = markdown.split("```")
    chunks[::2] = [RELATIVE_LINK.sub(rewrite_link, prose) for prose in chunks[::2]]
    return "```".join(chunks)
