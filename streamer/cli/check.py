"""`streamer check`"""

from rich.text import Text

from streamer.cli.common import Config, Json, print_json, printable, start, stdout
from streamer.errors import Stop, counted

_STYLES = {"ok": "green", "note": "yellow", "failed": "bold red"}


def check(json: Json = False, config: Config = None) -> None:
    """Try Kafka, the registry, the input, the LLM and the models before a deployment. It writes nothing."""
    settings = start(config)
    from streamer.operations.check import Check

    findings = []
    for finding in Check(settings).findings():
        findings.append(finding)
        if not json:
            line = Text.assemble(
                (f"{finding.state:<8}", _STYLES[finding.state]), f"{finding.subject:<10}", printable(finding.text)
            )
            stdout.print(line, soft_wrap=True)
    if json:
        print_json({"schema_version": 1, "findings": [finding._asdict() for finding in findings]})
    if failed := sum(finding.state == "failed" for finding in findings):
        raise Stop(f"{counted(failed, 'check')} failed.")
