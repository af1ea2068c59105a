"""`checks.json`: what the checks of each stage's first step have found, and so what later launches choose."""

from dataclasses import asdict, replace

from purestep.core.checks.findings import StageFindings
from purestep.store import migrations
from purestep.store.run_folder import CHECKS, RunFolder
from purestep.utils.writing import json_bytes


def read_findings(folder: RunFolder, is_edited: bool = False) -> dict[str, StageFindings]:
    """Returns the findings by stage. If they are lost, or the code `is_edited`, the checks will run again."""
    if not (folder.path / CHECKS).exists() or folder.checksums.fault(CHECKS):
        stored = migrations.implied_checks(folder.path, folder.info().stages)
    else:
        stored = folder.read_json(CHECKS)
    findings = {stage: StageFindings.from_json(fields) for stage, fields in stored.items()}
    if is_edited:
        return {stage: replace(old, steps={}, validation={}) for stage, old in findings.items()}
    return findings


def write_findings(folder: RunFolder, findings: dict[str, StageFindings]) -> None:
    """Writes them, unless the run has them already."""
    file = folder.path / CHECKS
    content = json_bytes({stage: asdict(own) for stage, own in findings.items()})
    if not file.exists() or file.read_bytes() != content:
        folder.checksums.write(CHECKS, content)
