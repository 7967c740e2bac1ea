"""Scores a model of `recipe=tiny_sft` through its export, as a user of transformers would run it."""

import torch
from transformers import AutoTokenizer

from k3mega.chat.conversation import Call
from k3mega.chat.k3_format import K3Format
from k3mega.chat.parser import Parser
from k3mega.data.chats import toy
from k3mega.data.tokenizer import ByteTokenizer
from tests.support.folders import in_transformers


def replies(folder, records, turn):
    """Greedy, to each conversation's first `turn` messages. None where a reply is not well formed."""
    tokenizer, model, found = AutoTokenizer.from_pretrained(folder), in_transformers(folder), []
    prompts = tokenizer.apply_chat_template(
        [record["messages"][:turn] for record in records], records[0].get("tools"), add_generation_prompt=True
    )["input_ids"]
    chat = K3Format(ByteTokenizer())
    for ids in model.generate(torch.tensor(prompts), max_new_tokens=160, do_sample=False)[
        :, len(prompts[0]) :
    ].tolist():
        parser = Parser(chat, "think")
        parser.feed(ids[: ids.index(chat.stop) + 1] if chat.stop in ids else ids)
        found.append(parser.messages()[0] if parser.outcome == "finished" else None)
    return found


def scores(folder, count=100):
    """The shares of held-out numbers that are reversed, of keys that get the right call, and of results passed on."""
    numbers, keys = toy.prompts(held_out=True)[:: 1000 // count], toy.DIGITS
    reversed_ = replies(folder, list(map(toy.reversal, numbers)), 1)
    look_ups = [toy.look_up(key, str(9 - int(key))) for key in keys]
    calls, answers = replies(folder, look_ups, 1), replies(folder, look_ups, 3)
    right = (
        [reply and reply.parts == (digits[::-1],) for reply, digits in zip(reversed_, numbers, strict=True)],
        [
            reply and reply.calls == (Call("get", {"key": key}, "call_0_1"),)
            for reply, key in zip(calls, keys, strict=True)
        ],
        [reply and reply.parts == (str(9 - int(key)),) for reply, key in zip(answers, keys, strict=True)],
    )
    return [sum(map(bool, each)) / len(each) for each in right]
