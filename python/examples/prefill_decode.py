"""A prefill process computes a prompt's KV cache, and a decode process pulls that and generates.

    python python/examples/prefill_decode.py

The first decoder is killed after its pull. The second pulls the same cache, and the prefill process makes
no call for either.
"""

import argparse
import multiprocessing
import os
import signal
from typing import Any

import gpt2
import rankwire
import torch
from transformers import DynamicCache

TOKENS_PER_PAGE, PAGES = 4, 256


def paged_cache(model: gpt2.Model) -> list[torch.Tensor]:
    """A tensor for each layer. A page holds the keys and values of some tokens."""
    config = model.network.config
    shape = (PAGES, TOKENS_PER_PAGE, 2, config.n_head, config.n_embd // config.n_head)
    return [torch.zeros(shape, device=model.device) for _ in range(config.n_layer)]


def in_all_layers(pages: list[int], cache: list[torch.Tensor]) -> list[int]:
    return [layer * PAGES + page for layer in range(len(cache)) for page in pages]


def decode(arguments: argparse.Namespace, offer: dict[str, Any], crash: bool) -> None:
    model, agent = gpt2.Model(arguments.model, arguments.device), rankwire.Agent("decode")
    cache, mine = paged_cache(model), list(range(len(offer["pages"])))
    prefill, size = agent.connect(offer["address"]), cache[0][0].nbytes
    theirs = agent.open(prefill, offer["descriptor"]).pages(size, in_all_layers(offer["pages"], cache))
    agent.read(theirs, rankwire.pages(cache, size, in_all_layers(mine, cache)))
    if crash:
        os.kill(os.getpid(), signal.SIGKILL)

    past, tokens = DynamicCache(), [offer["first token"]]
    for index, layer in enumerate(cache):
        keys, values = layer[mine].flatten(0, 1)[: offer["length"]].permute(1, 2, 0, 3)
        past.update(keys[None], values[None], index)
    while len(tokens) < arguments.tokens:
        logits = model.network(torch.tensor([tokens[-1:]], device=model.device), past_key_values=past).logits
        tokens.append(int(logits[0, -1].argmax()))
    agent.send_tensor(torch.tensor(tokens), prefill)
    agent.recv(bytearray(), prefill)


def main() -> None:
    arguments = gpt2.options(__doc__).parse_args()
    # Decoders are forked from a process that has imported the libraries already, so they start quickly.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["transformers.models.gpt2.modeling_gpt2"])
    model, agent = gpt2.Model(arguments.model, arguments.device), rankwire.Agent("prefill")
    prompt, cache = model.encode(arguments.prompt), paged_cache(model)
    output = model.network(torch.tensor([prompt], device=model.device))

    # The pages lie anywhere, as those of a serving engine do.
    pages, position = torch.randperm(PAGES)[: -(-len(prompt) // TOKENS_PER_PAGE)], torch.arange(len(prompt))
    for layer, computed in zip(cache, output.past_key_values.layers, strict=True):
        by_token = torch.cat([computed.keys, computed.values]).permute(2, 0, 1, 3)
        layer[pages[position // TOKENS_PER_PAGE], position % TOKENS_PER_PAGE] = by_token
    memory = agent.register(cache)
    offer = {"address": agent.address, "descriptor": memory.descriptor, "pages": pages.tolist()}
    offer |= {"length": len(prompt), "first token": int(output.logits[0, -1].argmax())}

    first = processes.Process(target=decode, args=(arguments, offer, True))
    first.start()
    first.join()
    print(f"the first decoder has ended with {first.exitcode}")
    processes.Process(target=decode, args=(arguments, offer, False)).start()
    status = agent.probe(timeout=600)
    tokens = agent.recv_tensor(status.source)
    agent.send(b"", status.source)
    memory.retire().wait()
    model.check(prompt, tokens.tolist())


if __name__ == "__main__":
    main()
