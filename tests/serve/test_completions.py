"""The server on a real model, through OpenAI's client and the harness's."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import save_file

from k3mega.serve.server import listen
from tests.support.folders import export, lively_weights, write_folder
from tests.support.models import small_model, small_run
from tests.support.plain_k3 import PlainK3
from tests.support.program import in_a_process, k3mega, refused, wait_for
from tests.support.server import serving

MODEL = small_model("layers=2", "vocab_size=264")
ENDLESS = {"model": "k3", "prompt": "a" * 900_000}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    write_folder(MODEL, folder := tmp_path_factory.mktemp("served") / "source")
    return folder


@pytest.fixture(scope="module")
def clients(source):
    with serving(source, "--tokenizer", "bytes", "--max-queue", 8) as both:
        yield both


def plain_log_probs(ids, weights=None):
    return PlainK3(MODEL, weights or lively_weights(MODEL)).logits(torch.tensor(ids)).detach().log_softmax(-1)


def test_seeds_choices_streams_and_stops(clients):
    def ask(**more):
        return clients[0].completions.create(**{"model": "k3", "prompt": ["hi", "naïve"], "n": 2, "seed": 3} | more)

    whole = ask(logprobs=1)
    texts = [choice.text for choice in whole.choices]
    assert len(set(texts)) == 4 and [x.text for x in ask().choices] == texts != [x.text for x in ask(seed=None).choices]
    assert ask(prompt=list("naïve".encode()), n=1).choices[0].text == texts[2]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        8,
        sum(len(x.logprobs.tokens) for x in whole.choices),
    )

    *chunks, last = ask(stream=True, logprobs=1, stream_options={"include_usage": True})
    assert last.usage.total_tokens == whole.usage.total_tokens and last.usage.prompt_tokens_details.cached_tokens == 6
    for choice in whole.choices:
        own = [x.choices[0] for x in chunks if x.choices[0].index == choice.index]
        assert "".join(x.text for x in own) == choice.text and [x.finish_reason for x in own if x.finish_reason] == [
            choice.finish_reason
        ]
        assert np.allclose(
            [y for x in own for y in x.logprobs.token_logprobs], choice.logprobs.token_logprobs, atol=1e-4
        )

    longest = max(texts, key=len)
    cut = ask(stop=(stop := longest[5:7])).choices[texts.index(longest)]
    assert (cut.text, cut.finish_reason) == (longest.partition(stop)[0], "stop")


def test_echo_scores_the_prompt(clients):
    ids = list(b"hello there")
    (choice,) = (
        clients[0].completions.create(model="k3", prompt="hello there", max_tokens=0, echo=True, logprobs=2).choices
    )
    expected, found = plain_log_probs(ids)[:-1], choice.logprobs
    assert choice.text == "hello there" and found.text_offset == list(range(11)) and found.token_logprobs[0] is None
    assert np.allclose(found.token_logprobs[1:], expected[range(10), ids[1:]], atol=1e-4)
    assert np.allclose([max(x.values()) for x in found.top_logprobs[1:]], expected[:, :257].amax(1), atol=1e-4)


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"model": "other"}, 404, "only k3"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [264]}, 400, "token id 264"),
        ({"prompt": [-1]}, 400, "token id -1"),
        ({"prompt": []}, 400, "prompt"),
        ({"max_tokens": 2**70}, 400, "context holds"),
        ({"temperature": -1}, 400, "temperature"),
        ({"seed": 2**63}, 400, "seed"),
        ({"n": 9}, 400, "--max-queue"),
        ({"best_of": 2}, 400, "does not support"),
        ({"frequency_penalty": 3}, 400, "frequency_penalty"),
        ({"logit_bias": {"257": 1}}, 400, "token id 257"),
        ({"prompt": "a" * 10**7}, 400, "has over 1,048,576 tokens"),
        ({"prompt": [1] * 2**21}, 413, "commas"),
        ({"prompt": "a" * 2**25}, 413, "32 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_gets_openais_error(clients, change, status, words):
    response = clients[1].post("/v1/completions", json={"prompt": "a", "presence_penalty": 0} | change)
    assert response.status_code == status and words in response.json()["error"]["message"]


def test_choices_share_the_scores_of_their_prompt(clients):
    client, plain = clients
    asked = {"model": "k3", "prompt": ["hello there", "bye"], "max_tokens": 2, "echo": True, "logprobs": 1, "seed": 1}
    before = plain.get("/health").json().get("computed_tokens", 0)
    whole = client.completions.create(**asked, n=3).choices
    assert plain.get("/health").json()["computed_tokens"] - before < 2 * len("hello therebye")
    chunks = [x.choices[0] for x in client.completions.create(**asked, n=3, stream=True)]
    for choice in whole:
        ids = list(asked["prompt"][choice.index // 3].encode())
        expected = plain_log_probs(ids)[range(len(ids) - 1), ids[1:]]
        assert np.allclose(choice.logprobs.token_logprobs[1 : len(ids)], expected, atol=1e-4)
        own = [x for x in chunks if x.index == choice.index]
        assert "".join(x.text for x in own) == choice.text
        assert [y for x in own for y in x.logprobs.text_offset] == choice.logprobs.text_offset


def test_sampling_options_reach_the_engine(clients):
    def ids(**options):
        body = {"prompt": "hi", "max_tokens": 12, "seed": 1, "return_token_ids": True} | options
        return clients[1].post("/v1/completions", json=body).json()["choices"][0]["token_ids"]

    assert ids(top_k=1) == ids(min_p=1) == ids(temperature=0) != ids() == ids(top_k=-1, min_p=0, repetition_penalty=1)
    assert ids(logit_bias={"65": 100}) == [65] * 12
    favoured = {"logit_bias": {"65": 100, "66": 100}, "temperature": 0}
    for penalty in ({"frequency_penalty": -2}, {"presence_penalty": -2}, {"repetition_penalty": 100}):
        assert len({tuple(ids(**favoured | penalty)), tuple(ids(**favoured, frequency_penalty=2))}) == 2


def test_a_body_that_says_it_is_too_large_is_refused_unread(clients):
    url = clients[0].base_url
    head = (
        "POST /v1/completions HTTP/1.1\r\nHost: k3\r\nAuthorization: Bearer key\r\nContent-Type: application/json\r\n"
    )
    with socket.create_connection((url.host, url.port), timeout=60) as connection:
        connection.sendall(f"{head}Content-Length: {2**30}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_metrics_and_the_access_log_count_each_request(source):
    lines = []
    with serving(source, "--tokenizer", "bytes", log=lines) as (client, plain):
        answer = client.completions.create(model="k3", prompt="secret", max_tokens=3, n=2, logit_bias={"65": 100})
        plain.get("/v1/no%0Asuch")

        def samples():
            families = text_string_to_metric_families(plain.get("/metrics").text)
            return {(x.name, *sorted(x.labels.values())): x.value for family in families for x in family.samples}

        wait_for(lambda: ("k3mega_requests_total", "404", "other") in samples())
        found = samples()
        assert plain.get("/metrics", headers={"Authorization": ""}).status_code == 401
    expected = {
        ("k3mega_requests_total", "/v1/completions", "200"): 1,
        ("k3mega_tokens_total", "prompt"): 6,
        ("k3mega_tokens_total", "completion"): 6,
        ("k3mega_answers_total", "length"): 2,
        ("k3mega_time_to_first_token_seconds_count",): 1,
        ("k3mega_computed_tokens_total",): 5 + 2 * 3,
        ("k3mega_answers_waiting",): 0,
    }
    assert {key: found[key] for key in expected} == expected
    served, missing, refusal = (line.split()[1:] for line in lines if " 127.0.0.1 " in line)
    assert served[1:4] == ["POST", "/v1/completions", "200"]
    assert served[5:] == [f"id={answer.id}", "prompt_tokens=6", "cached_tokens=0", "completion_tokens=6"]
    assert missing[2:4] == ["/v1/no%0Asuch", "404"] and refusal[2:4] == ["/metrics", "401"]


def test_other_refusals(clients):
    client, plain = clients
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="other").models.list()
    with pytest.raises(openai.BadRequestError, match="no chat format"):
        client.chat.completions.create(model="k3", messages=[{"role": "user", "content": "a"}])
    as_json = {"Content-Type": "application/json"}
    for status, response in [
        (400, plain.post("/v1/completions", content=b"{", headers=as_json)),
        (400, plain.post("/v1/completions", content=rb'{"prompt": "\ud83d"}', headers=as_json)),
        (415, plain.post("/v1/completions", content=b'{"prompt": "a"}')),
        (404, plain.get("/v1/nothing")),
        (403, plain.post("/update_weights_from_disk", json={"model_path": "source"})),
    ]:
        assert response.status_code == status and response.json()["error"]["message"]
    assert [model.id for model in client.models.list()] == ["k3"]


@pytest.mark.slow
def test_a_full_queue_gets_429_and_clients_that_leave_make_room(clients):
    client, plain = clients
    stream = client.completions.create(**ENDLESS, n=4, stream=True)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.with_options(timeout=2).completions.create, **ENDLESS, n=4)
        wait_for(lambda: plain.get("/health").json()["unfinished"] == 8)
        with pytest.raises(openai.RateLimitError):
            client.completions.create(**ENDLESS)
        assert isinstance(waiting.exception(), openai.APITimeoutError)
    stream.close()
    wait_for(lambda: plain.get("/health").json()["unfinished"] == 0)
    computed = [
        client.completions.create(model="k3", prompt="a", max_tokens=1) and plain.get("/health").json()
        for _ in range(2)
    ]
    assert computed[1]["computed_tokens"] - computed[0]["computed_tokens"] == 1


def test_a_port_that_is_taken_is_named(source):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in refused("serve", source, "--tokenizer", "bytes", "--port", taken.getsockname()[1])


@pytest.mark.slow
@pytest.mark.parametrize("layout", [[], ["parallel.tp=2", "parallel.pp=2"]], ids=str)
def test_reloading_takes_new_weights_whole_or_not_at_all(source, corpus, layout):
    write_folder(MODEL, "next")
    save_file(weights := {name: 0.8 * x for name, x in lively_weights(MODEL).items()}, "next/model.safetensors")
    write_folder(MODEL, "diverged")
    spoilt = {name: x.clone() for name, x in weights.items()}
    spoilt["lm_head.weight"][-1, -1] = torch.inf  # which only the last of several ranks holds
    save_file(spoilt, "diverged/model.safetensors")
    write_folder(small_model("layers=3", "vocab_size=264"), "deeper")
    k3mega(*small_run(corpus, "model.vocab_size=264", "train.stop_after=1"))
    shard = max(Path("run/checkpoints").glob("*/*.distcp"), key=lambda path: path.stat().st_size)
    shard.write_bytes(bytes(byte ^ (place % 997 == 0) for place, byte in enumerate(shard.read_bytes())))

    with serving(source, "--tokenizer", "bytes", "--allow-reload", *layout) as (client, plain):

        def gap(weights):
            choice = client.completions.create(
                model="k3", prompt="hello", max_tokens=1, logprobs=0, temperature=0
            ).choices[0]
            return abs(choice.logprobs.token_logprobs[0] - plain_log_probs(list(b"hello"), weights)[-1, :257].max())

        assert gap(None) < 1e-4
        for path, words in {
            "nowhere": "no folder",
            "x" * 300: "cannot be read",
            "deeper": "model.layers",
            "run": "damaged",
            "diverged": "not finite",
        }.items():
            response = plain.post("/update_weights_from_disk", json={"model_path": path})
            assert response.status_code == 400 and words in response.json()["message"] and gap(None) < 1e-4
        assert plain.post("/update_weights_from_disk", json={"model_path": "next", "flush_cache": True}).json()[
            "success"
        ]
        assert gap(weights) < 1e-4 < gap(None)


@pytest.mark.slow
def test_the_harness_scores_and_generates_through_its_api_client(source, clients):
    export(source, "--tokenizer", "bytes")

    def harness():
        from lm_eval.api.instance import Instance
        from lm_eval.models.openai_completions import LocalCompletionsAPI

        os.environ |= {"OPENAI_API_KEY": "key", "no_proxy": "127.0.0.1"}
        model = LocalCompletionsAPI(f"{clients[0].base_url}completions", model="k3", tokenizer="out", batch_size=2)
        scored = model.loglikelihood([Instance("loglikelihood", {}, ("hello", x), 0) for x in (" there", " you")])
        asked = Instance("generate_until", {}, ("hello", {"until": ["\n"], "max_gen_toks": 5}), 0)
        Path("found.json").write_text(json.dumps([scored, model.generate_until([asked])]))

    in_a_process(harness)
    scored, (text,) = json.loads(Path("found.json").read_text())
    for (total, _), ids in zip(scored, (list(b"hello there"), list(b"hello you")), strict=True):
        assert total == pytest.approx(plain_log_probs(ids)[range(4, len(ids) - 1), ids[5:]].sum().item(), abs=1e-3)
    assert (
        text == clients[0].completions.create(model="k3", prompt="hello", max_tokens=5, temperature=0).choices[0].text
    )


def test_a_connection_sends_each_write_without_waiting_for_the_last_to_be_acknowledged():
    with listen("127.0.0.1", 0) as own, socket.create_connection(own.getsockname()), own.accept()[0] as connection:
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
