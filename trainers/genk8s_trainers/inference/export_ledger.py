"""Which files of a folder an export wrote, and so the next may replace. This imports no torch."""

from collections.abc import Mapping

from genk8s_trainers.errors import UserError
from genk8s_trainers.store.ledger import Ledger


class ExportLedger(Ledger):
    ledger_key, records_prefix = ".genk8s-export.json", ".genk8s-export/"
    noun, verb = "export", "exported"

    def check_may_replace(self, force: bool) -> None:
        """An earlier export must go whole, or else `from_pretrained` could load a part of it with the new one."""
        if self.listed and not force:
            raise UserError(f"{self.store.url} holds an earlier export. Choose another --out, or add --force.")
        self.check_free(self.listed)

    def replace(self, files: Mapping[str, bytes | memoryview]) -> None:
        self.check_free(sorted({*files, *self.listed}))
        self.finish(self.write(files.items()))
