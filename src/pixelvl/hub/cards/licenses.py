"""The license that a model inherits from its sources."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

from modeling_haplovl.conversion.from_official import OFFICIAL_LICENSE_FIELDS, OFFICIAL_NOTICE_NAME
from pixelvl.models.serialization.provenance import INHERITED_LICENSE
from pixelvl_core.pretrained.licenses import find_license_files

# Each allows a derived work to use any later license in this list, or any license outside it.
PERMISSIVE_LICENSES = ("cc0-1.0", "unlicense", "mit", "bsd-2-clause", "bsd-3-clause", "apache-2.0")


def resolve_inherited_license(sources: list[dict[str, str]], directory: Path, files_url: str) -> dict[str, Any]:
    """Return the card metadata for the strictest license of `sources`, or {} if any source's license is unknown.

    `files_url` is the URL under which the Hub shows the files of `directory`.
    """
    files = find_license_files(directory)
    link = {"license_link": f"{files_url}/{quote(files[0].name)}"} if files else {}
    has_released_haplovl_source = any(OFFICIAL_LICENSE_FIELDS.items() <= source.items() for source in sources)
    if has_released_haplovl_source or (directory / OFFICIAL_NOTICE_NAME).exists():
        return {**OFFICIAL_LICENSE_FIELDS, **link, "extra_gated_eu_disallowed": True}
    sources = [source for source in sources if source.get("license") != INHERITED_LICENSE]
    if not sources or not all("license" in source for source in sources):
        return {}
    restrictive_ids_by_name = {
        source.get("license_name", source["license"]): source["license"]
        for source in sources
        if source["license"] not in PERMISSIVE_LICENSES
    }
    restrictive_ids = list(restrictive_ids_by_name.values())
    if not restrictive_ids:
        return {"license": max((source["license"] for source in sources), key=PERMISSIVE_LICENSES.index)}
    if len(restrictive_ids) == 1 and restrictive_ids[0] != "other":
        return {"license": restrictive_ids[0]}
    combined_name = re.sub(r"[^a-z0-9.-]+", "-", "-and-".join(restrictive_ids_by_name).lower())
    return {"license": "other", "license_name": combined_name, **link}
