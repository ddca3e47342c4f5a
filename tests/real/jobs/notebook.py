"""A notebook, which nbclient runs in a kernel."""

import nbclient
import nbformat

CELLS = [
    "import torch, torchvision\ntorch.manual_seed(0)\nmodel = torchvision.models.resnet18(num_classes=4)",
    "images, labels = torch.randn(4, 3, 32, 32), torch.arange(4)\nmodel(images).shape",
    "optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9)",
    """for step in range(20):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
f'{loss.item():.2f}'""",
    "model(torch.ones(3))",
    "from known_moment import peak_here\npeak_here(model)",
    "sum(one.numel() for one in model.parameters())",
]

book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in CELLS])
nbclient.NotebookClient(book, kernel_name="python3", allow_errors=True, startup_timeout=300).execute()
for cell in book.cells:
    print([one.get("ename") or one.data["text/plain"] for one in cell.outputs if one.output_type != "stream"])
