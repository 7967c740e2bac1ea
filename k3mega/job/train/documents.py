"""The documents of one training step, worked out again from the run's records."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from k3mega.batch.row import HASH_MODULUS, row_hash
from k3mega.config.schema import ParallelConfig
from k3mega.data.chats.rendering import Renderer
from k3mega.data.cursor_log import DataRecord
from k3mega.data.datasets import Dataset, saved_tokenizer
from k3mega.data.locate import UsedData, prepare_datasets
from k3mega.data.mixture import Mixture
from k3mega.data.places import check_places, fingerprints
from k3mega.model_description.phases import resolve_phases
from k3mega.tracking.metrics_log import end_of_step, read_metrics
from k3mega.utils.errors import UserError


def _decoder(dataset: Dataset, trust_remote_code: bool) -> Callable[[list[int]], str]:
    """Returns a function that turns a dataset's token ids back into text."""
    if dataset.manifest is None:
        return lambda ids: " ".join(map(str, ids))  # Megatron's own datasets record no tokenizer
    tokenizer = saved_tokenizer(dataset.folder, dataset.manifest, trust_remote_code)
    return Renderer(tokenizer, dataset.chat.settings).format.decode if dataset.chat else tokenizer.decode


def step_documents(folder: Path, record: DataRecord, step: int, trust_remote_code: bool) -> dict[str, Any]:
    """Replays the data order from `record` up to `step`, and returns that step's documents and data hash."""
    # The layout changes no batch, and may not fit this machine.
    config = record.config.model_copy(update={"parallel": ParallelConfig()})
    phases = resolve_phases(config)
    places = record.cursors or {}
    kept = UsedData(fingerprints(places), (folder,))
    preferences = config.method_traits.reads_preferences
    datasets = prepare_datasets(config.data, folder, kept, True, config.chat_in_use, preferences)
    check_places(config, {dataset.name: dataset.fingerprint for dataset in datasets}, places)
    mixture = Mixture(config, datasets, phases)
    seen = record.tokens
    mixture.restore(places)
    for done in range(record.step, step):
        if seen >= phases[-1].end:
            raise UserError(f"There is no step {step}: the run ends with step {done}.")
        phase = next(phase for phase in phases if seen < phase.end)
        plan = mixture.plan(phase, phase.batch_tokens(seen))
        seen += phase.batch_tokens(seen)

    decoders = {dataset.name: _decoder(dataset, trust_remote_code) for dataset in datasets}
    digest = 0
    documents = []
    for row, (name, spans) in enumerate(plan.rows):
        sequence = mixture.read(plan, phase.seq_len, row)
        first = 0
        digest += row_hash(row, sequence)
        for span in spans:
            length = span.stop - span.start
            text = decoders[name](sequence.tokens[0, first : first + length].tolist())
            place = {"sequence": row, "source": name, "document": span.document, "start": span.start, "stop": span.stop}
            documents.append(place | {"text": text})
            first += length
    lines = read_metrics(folder, end_of_step(folder, step - 1))
    logged = next((line.get("data_hash") for line, _ in lines if line["step"] == step), None)
    return {
        "step": step,
        "phase": phase.name,
        "data_hash": f"{digest % HASH_MODULUS:012x}",
        "logged_data_hash": logged,
        "documents": documents,
    }
