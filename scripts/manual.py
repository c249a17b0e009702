"""What MkDocs needs to build the manual: the files outside docs/, and a view of the public API."""

import ast
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
PUBLIC_NAMES = set(re.findall(r"\w+", (ROOT / "tests" / "public.txt").read_text()))


def on_files(files, config):
    """Add the README as the home page, and the other files that pages link to."""
    outside = [ROOT / "CHANGELOG.md", ROOT / "LICENSE", *ROOT.glob("examples/*.py")]
    paths = {str(path.relative_to(ROOT)): path for path in outside}
    for name, path in (paths | {"index.md": ROOT / "README.md"}).items():
        files.append(File.generated(config, name, abs_src_path=str(path)))


def on_page_markdown(markdown, **_):
    """Links are written for the repository. In the site, docs/ and its parent are one folder."""
    return markdown.replace("](docs/", "](").replace("](../", "](")


class PublicView(griffe.Extension):
    def on_attribute_instance(self, *, node, attr, **_):
        """Show a field that `setting(default, check, help)` declares with that default and help."""
        call = getattr(node, "value", None)
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "setting":
            attr.value = attr.value.arguments[0]
            if isinstance(attr.value, griffe.ExprName):  # A constant of the module.
                attr.value = attr.module[attr.value.name].value
            if isinstance(attr.value, griffe.ExprCall) and str(attr.value).startswith("_Unset"):
                attr.value = attr.value.arguments[0]
            attr.docstring = griffe.Docstring(ast.literal_eval(call.args[2]), parent=attr)

    def on_class_members(self, *, cls, **_):
        """Leave out the members that are not promised to users."""
        for name in set(cls.members) - PUBLIC_NAMES - {"__init__"}:
            cls.del_member(name)
