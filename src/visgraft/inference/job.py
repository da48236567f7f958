"""`predict` as a job that may be long: it saves as it goes, goes on after a stop, and accounts for every file."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from visgraft.core.console import log
from visgraft.core.errors import WriteError
from visgraft.core.figures import counted
from visgraft.core.outputs import Output, has_receipt
from visgraft.data.dataset import Dataset
from visgraft.data.formats.csv_out import write_csv
from visgraft.data.screening import Skipped
from visgraft.data.views import Subset
from visgraft.inference.images import GivenImages
from visgraft.inference.journal import Journal, journal_beside
from visgraft.inference.output import Saver, entry_of, write_entries
from visgraft.tasks.presenter import Result


@dataclass(frozen=True)
class Job:
    """`sound` are the indices of the `given` images that were not `skipped`. `predict` gives a result for each."""

    given: GivenImages
    sound: Sequence[int]
    skipped: Sequence[Skipped]
    savers: Sequence[Saver]
    predict: Callable[[Dataset], Iterable[Result]]
    overwrite: bool

    def to_standard_output(self, columns: Sequence[str]) -> None:
        write_entries((entry_of(result, None) for result in self._results(self.sound)), columns, None)

    def to_file(self, output: Output, columns: Sequence[str], identity: object) -> None:
        with journal_beside(output.path, identity) as journal:
            names = self._fill(journal, lambda result: entry_of(result, output))
            write_entries(journal.results(names), columns, output)
        name = output.path.name.removesuffix(".csv")[:200]
        self._account(output.path, "the results for", output.path.with_name(f"{name}.skipped.csv"))

    def to_folder(self, folder: Path, identity: object) -> None:
        with journal_beside(folder / "masks", identity) as journal:
            self._fill(journal, lambda _: None)
        self._account(folder, "the masks of", folder / "skipped.csv")

    def _results(self, indices: Sequence[int]) -> Iterator[Result]:
        for index, result in zip(indices, self.predict(Subset(self.given, indices)), strict=True):
            for saver in self.savers:
                saver.save(result, index)
            yield result

    def _fill(self, journal: Journal, entry: Callable[[Result], object]) -> list[bytes]:
        """Gives the name of each sound image in the journal."""
        stamps = self.given.file_stamps()

        def name_of(index: int) -> bytes:
            pictures = [saver.paths[index] for saver in self.savers]
            return journal.name(self.given.key(index), stamps[index], index, pictures)

        names = {index: name_of(index) for index in self.sound}
        left = [index for index, name in names.items() if not journal.has(name)]
        if len(left) < len(names):
            log.info("Going on: %d of %d images are done.", len(names) - len(left), len(names))
        for index, result in zip(left, self._results(left), strict=True):
            names[index] = name_of(index)
            journal.add(names[index], entry(result))
        return list(names.values())

    def _account(self, out: Path, what: str, listing: Path) -> None:
        rows = [(each.key, each.reason) for each in self.skipped]
        rows += [(path, "not an image file") for path in self.given.others]
        log.info("Wrote %s %s to %s.", what, counted(len(self.sound), "image"), out)
        if not rows:
            if has_receipt(listing, "predict"):  # That of an earlier call would now be wrong.
                listing.unlink()
            return
        try:
            write_csv(Output(listing, "predict", overwrite=self.overwrite), ["path", "reason"], rows)
            log.info("%s lists the %s that got none.", listing, counted(len(rows), "file"))
        except WriteError as error:
            log.warning("the results are whole, but the files that got none are not listed: %s", error)
