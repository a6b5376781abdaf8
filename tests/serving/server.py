"""Run the exported models in a folder on its requests, where lowprec and its libraries cannot be imported."""

import sys
from pathlib import Path

import torch


def onnx_runner(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(path, options)
    names = [each.name for each in session.get_inputs()]

    def run(*request):
        inputs = {name: tensor.numpy() for name, tensor in zip(names, request, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, inputs)]

    return run


LOADERS = {
    ".pt2": lambda path: torch.export.load(path).module(),
    ".aoti": lambda path: torch._inductor.aoti_load_package(str(path.rename(path.with_suffix(".aoti.pt2")))),
    ".onnx": onnx_runner,
    ".ts": torch.jit.load,
}


def answer(model, request):
    try:
        return list(model(*request))
    except Exception as error:
        return str(error)


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(["lowprec", "torchao", "numba", "torchrec", "fbgemm_gpu"]))
    torch.set_num_threads(2)  # an error inside a parallel loop would abort the process
    folder = Path(sys.argv[1])
    requests = torch.load(folder / "requests")
    models = {p.stem: LOADERS[p.suffix](p) for p in list(folder.iterdir()) if p.suffix in LOADERS}
    answers = {name: [answer(model, request) for request in requests] for name, model in models.items()}
    torch.save(answers, folder / "answers")
