"""Time our server on loopback, beside CTranslate2 and transformers behind FastAPI and uvicorn.

Each client sends a news sentence, reads the answer as a stream, and sends the next. All search
greedily in float32, with the same threads, and share the cores with the clients. A peer cannot
admit a request to a running batch, so it takes all that wait, up to 64, when it is free.
CTranslate2 streams each token and answers a sentence as soon as that one ends. So does transformers
here, though its batch keeps the ended rows.
"""

import argparse
import asyncio
import json
import logging
import multiprocessing
import os
import queue
import socket
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, Callable, Dict, List, Optional, Tuple

from decode import _convert, _converted_folder
from harness import (
    Contender,
    cuda_device,
    describe_machine,
    device,
    in_own_process,
    lines,
    markdown_table,
    on_gpu,
    parse_arguments,
)

MODEL = "google-t5/t5-small"
MAX_STEPS = 128
PEER_BATCH = 64
COUNTS = {1: 24, 16: 128, 64: 256}  # sentences for each number of clients

Tell = Callable[[int, int, bool], None]  # a row of the batch, its token, and whether it is the last
Timing = Tuple[float, float, str]  # seconds to the first token and to the end, and the text


def ctranslate2_batches(tokenizer: Any, work: Path) -> Callable[[List[List[int]], Tell], None]:
    import ctranslate2

    threads = int(os.environ["OMP_NUM_THREADS"])
    place = {"device": "cuda", "device_index": cuda_device()} if on_gpu() else {}
    folder = str(_converted_folder(MODEL, work))
    model = ctranslate2.Translator(folder, intra_threads=threads, **place)

    def run(sources: List[List[int]], tell: Tell) -> None:
        def on_token(step: Any) -> None:
            tell(step.batch_id, step.token_id, step.is_last)

        model.translate_batch(
            list(map(tokenizer.convert_ids_to_tokens, sources)),
            beam_size=1,
            max_decoding_length=MAX_STEPS,
            callback=on_token,
        )

    return run


def transformers_batches(tokenizer: Any, work: Path) -> Callable[[List[List[int]], Tell], None]:
    from transformers import T5ForConditionalGeneration

    model = T5ForConditionalGeneration.from_pretrained(MODEL).to(device())

    class Streamer:
        def __init__(self, tell: Tell) -> None:
            self.tell, self.steps, self.ended = tell, -1, set()

        def put(self, tokens: Any) -> None:
            self.steps += 1  # The first call has the start tokens.
            for row, token in enumerate(tokens.tolist() if self.steps else ()):
                if row not in self.ended:
                    if token == tokenizer.eos_token_id or self.steps == MAX_STEPS:
                        self.ended.add(row)
                    self.tell(row, token, row in self.ended)

        def end(self) -> None:
            pass

    def run(sources: List[List[int]], tell: Tell) -> None:
        padded = tokenizer.pad({"input_ids": sources}, return_tensors="pt").to(device())
        model.generate(**padded, max_new_tokens=MAX_STEPS, streamer=Streamer(tell))

    return run


def serve_peer(batches: Callable, work: Path, port: int) -> None:
    import uvicorn
    from fastapi import FastAPI, Request
    from fastapi.responses import StreamingResponse
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    run, waiting, app = batches(tokenizer, work), queue.SimpleQueue(), FastAPI()

    def work_through() -> None:
        had_several = False
        while True:
            batch = [waiting.get()]
            if had_several:  # Those that the last batch has just answered are about to ask again.
                time.sleep(0.005)
            while len(batch) < PEER_BATCH and not waiting.empty():
                batch.append(waiting.get())
            had_several = len(batch) > 1
            run([ids for ids, _ in batch], lambda row, *told, batch=batch: batch[row][1](told))

    @app.post("/generate_stream")
    async def generate(request: Request) -> StreamingResponse:
        tokens, loop = asyncio.Queue(), asyncio.get_running_loop()
        ids = tokenizer((await request.json())["inputs"]).input_ids
        waiting.put((ids, lambda told: loop.call_soon_threadsafe(tokens.put_nowait, told)))

        async def events() -> Any:
            written, is_last = [], False
            while not is_last:
                token, is_last = await tokens.get()
                written.append(token)
                text = tokenizer.decode(written, skip_special_tokens=True) if is_last else None
                piece = {"text": tokenizer.convert_ids_to_tokens(token)}
                yield f"data: {json.dumps({'token': piece, 'generated_text': text})}\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")

    threading.Thread(target=work_through, daemon=True).start()
    sys.setswitchinterval(0.0005)  # as ours does
    uvicorn.run(app, port=port, log_level="error", http="h11", loop="asyncio")


class Offline:
    """The predictor, called directly."""

    def __init__(self) -> None:
        from allennlp_t5heads import T5HeadsPredictor

        logging.disable(logging.WARNING)
        self.predictor = T5HeadsPredictor.load(MODEL, cuda_device=cuda_device())

    def timed(self, sources: List[str]) -> Tuple[float, List[str]]:
        start = time.perf_counter()
        texts = self.predictor.generate(sources, beam_size=1, max_steps=MAX_STEPS)
        return time.perf_counter() - start, texts


async def load(port: int, sources: List[str], clients: int) -> Tuple[float, List[Timing]]:
    """Bare sockets that stay open, since an HTTP library would take much of the two cores."""
    timings: Dict[int, Timing] = {}
    unsent = enumerate(sources)

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for number, source in unsent:
            body = json.dumps({"inputs": source, "parameters": {"max_new_tokens": MAX_STEPS}})
            start = time.perf_counter()
            writer.write(
                "POST /generate_stream HTTP/1.1\r\nHost: localhost\r\nContent-Type: "
                f"application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 200"), head
            stream = await reader.readuntil(b"data: ")
            first = time.perf_counter() - start
            stream += await reader.readuntil(b"\r\n0\r\n\r\n")
            last = json.loads(stream.rpartition(b"\ndata: ")[2].partition(b"\n")[0])
            timings[number] = first, time.perf_counter() - start, last["generated_text"]
        writer.close()

    start = time.perf_counter()
    await asyncio.wait_for(asyncio.gather(*(client() for _ in range(clients))), 120)
    return time.perf_counter() - start, [timings[number] for number in range(len(sources))]


def start_server(name: str, work: Path) -> Tuple[Any, int]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    if name == "t5heads":
        command = [sys.executable, "-m", "allennlp", "t5heads", "serve", MODEL, "--port", str(port)]
        command += ["--cuda-device", str(cuda_device())]
        process: Any = subprocess.Popen(command, env={**os.environ, "T5HEADS_API_KEY": ""})
        is_alive = lambda: process.poll() is None  # noqa: E731
    else:
        batches = ctranslate2_batches if name == "CTranslate2" else transformers_batches
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=serve_peer, args=(batches, work, port), daemon=True)
        process.start()
        is_alive = process.is_alive
    while is_alive():
        try:
            socket.create_connection(("127.0.0.1", port)).close()
            return process, port
        except ConnectionRefusedError:
            time.sleep(0.2)
    raise SystemExit(f"The server of {name} did not start.")


def milliseconds(seconds: List[float]) -> str:
    """The median, and the 99th percentile by the nearest rank."""
    highest = sorted(seconds)[-(-99 * len(seconds) // 100) - 1]
    return f"{1000 * statistics.median(seconds):,.0f} / {1000 * highest:,.0f}"


def news(data: Path, count: int) -> List[str]:
    """Lines from all over newstest2013 that are one sentence, so that we split none of them."""
    from allennlp_t5heads.data.documents import split

    spread = lines(data / "wmt" / "newstest2013.en", 3000)
    spread = [line for start in range(23) for line in spread[start::23]]
    single = (line for line in spread if split(line) == ([line], ["", ""]))
    return ["translate English to German: " + next(single) for _ in range(count)]


def main() -> None:
    names = ["t5heads", "CTranslate2", "transformers"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds wmt/")
    parser.add_argument("--work", type=Path, default=Path("runs/bench"), help="for model files")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--clients", nargs="+", type=int, choices=COUNTS, default=list(COUNTS))
    parser.add_argument("--count", type=int, help=f"sentences in each run, in place of {COUNTS}")
    args = parse_arguments(parser)
    args.work.mkdir(parents=True, exist_ok=True)
    counts = {clients: args.count or COUNTS[clients] for clients in args.clients}
    sources = in_own_process(news, args.data, max(counts.values()))
    if "CTranslate2" in args.only and not _converted_folder(MODEL, args.work).exists():
        in_own_process(_convert, MODEL, _converted_folder(MODEL, args.work))

    predictor = Contender(Offline)
    predictor.call("timed", sources[:2])
    offline = {n: predictor.call("timed", sources[:count]) for n, count in counts.items()}
    rows, rates = [], {}
    added: Optional[float] = None
    for name in sorted(args.only, key=str.lower):  # CTranslate2 first, for the ratios
        process, port = start_server(name, args.work)
        try:
            asyncio.run(load(port, sources[:2], 1))
            for clients, count in counts.items():
                seconds, timings = asyncio.run(load(port, sources[:count], clients))
                first, whole, texts = map(list, zip(*timings))
                rates[name, clients], peers = count / seconds, rates.get((names[1], clients))
                same = sum(map(str.__eq__, texts, offline[clients][1]))
                rows.append(
                    {
                        "Clients": clients,
                        "Server": name,
                        "Sentences a second": f"{count / seconds:.1f}",
                        "× our offline rate": f"{offline[clients][0] / seconds:.2f}",
                        "× CTranslate2": f"{count / seconds / peers:.2f}" if peers else "–",
                        "First token, ms": milliseconds(first),
                        "End, ms": milliseconds(whole),
                        "Same text": f"{same}/{count}",
                    }
                )
                print(rows[-1], file=sys.stderr, flush=True)
            if name == "t5heads" and 1 in counts:  # in turns, as the machine's speed drifts
                added = statistics.median(
                    asyncio.run(load(port, [source], 1))[1][0][1]
                    - predictor.call("timed", [source])[0]
                    for source in sources[: counts[1]]
                )
        finally:
            process.terminate()
    predictor.close()

    print(describe_machine("torch", "transformers", "ctranslate2"), f"; {args.threads} threads")
    print("Times are the median / the 99th percentile.\n")
    print(markdown_table(sorted(rows, key=lambda row: row["Clients"])))
    if added is not None:
        print(f"\nFor one client, a median of {1000 * added:.1f} ms more than the predictor.")


if __name__ == "__main__":
    main()
