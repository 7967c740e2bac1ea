"""Finds the bytes that each token stands for. Grammars need them, and so do a chat's log-probabilities."""

import re
from typing import NamedTuple

from k3mega.data.tokenizer import ByteTokenizer, Tokenizer

_PROBE = 'a {"b": [1, "Cd"]}'
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class TokenBytes(NamedTuple):
    by_id: list[bytes] | None
    """Each token's bytes, or None unless the vocabulary is byte-level or SentencePiece.

    An id that the tokenizer lacks has no bytes.
    """
    special: frozenset[int]
    """The ids of the special tokens. Their bytes are their names."""


def token_bytes(tokenizer: Tokenizer, vocab_size: int) -> TokenBytes:
    """Reads the bytes of the first `vocab_size` ids."""
    if isinstance(tokenizer, ByteTokenizer):
        return TokenBytes(
            [bytes([x]) if x < 256 else b"" for x in range(vocab_size)], frozenset(range(256, vocab_size))
        )
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    pretrained = tokenizer.as_transformers_has_it()
    pieces = pretrained.get_vocab()
    added = pretrained.added_tokens_decoder
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    probe_ids = tokenizer.encode([_PROBE])[0]
    is_byte_level = any("Ġ" in piece for piece in pretrained.convert_ids_to_tokens(probe_ids))  # its space
    by_id = [b""] * vocab_size
    for piece, token in pieces.items():
        if token >= vocab_size:
            continue
        if token in added:
            by_id[token] = added[token].content.encode()
        elif is_byte_level and set(piece) <= byte_of.keys():
            by_id[token] = bytes(map(byte_of.__getitem__, piece))
        elif byte := _BYTE_TOKEN.fullmatch(piece):
            by_id[token] = bytes.fromhex(byte[1])
        else:
            by_id[token] = piece.replace("▁", " ").encode()
    is_right = b"".join(by_id[token] for token in probe_ids).strip() == _PROBE.encode()
    special = {*pretrained.all_special_ids, *(token for token, each in added.items() if each.special)}
    return TokenBytes(by_id if is_right else None, frozenset(token for token in special if token < vocab_size))
