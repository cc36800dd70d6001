"""Runs snippets without the harness, each in a process of its own, and prints what each showed as JSON."""

import contextlib
import io
import json
import multiprocessing
import signal
import sys

PATIENCE = 120


def show(snippet, names, connection):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            exec(snippet, names)
        except Exception as error:
            print(f"{type(error).__name__}: {error}")
    connection.send(printed.getvalue().strip())


def shown_by(snippet, names):
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=show, args=(snippet, names, sender))
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(PATIENCE) else "the process hangs"
    except EOFError:
        process.join()
        return f"the process dies of {signal.Signals(-process.exitcode).name}"
    finally:
        process.kill()


if __name__ == "__main__":
    shared, *snippets = json.load(sys.stdin)
    exec(shared, names := {})
    assert "harness" not in sys.modules
    print("\n" + json.dumps([shown_by(snippet, names) for snippet in snippets]))
