import ast
import gc
import io
import threading

import numpy as np

from swag_dist.training.data.samples import _array


def test_an_array_is_read_while_other_threads_parse_python_during_each_collection():
    def parse_elsewhere(phase, _):
        if phase == "start" and threading.current_thread() is reader:
            (other := threading.Thread(target=ast.parse, args=["1"])).start()
            other.join()

    reader, file, thresholds = threading.current_thread(), io.BytesIO(), gc.get_threshold()
    np.save(file, values := np.arange(24).reshape(2, 3, 4))
    gc.callbacks.append(parse_elsewhere)
    gc.set_threshold(2, 10**6, 10**6)
    try:
        read = _array("a", file.getvalue())
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(parse_elsewhere)
    assert np.array_equal(read, values) and gc.isenabled()
