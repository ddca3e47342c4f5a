"""Lightning trains a model of timm, with four workers that are forked anew for each epoch."""

import lightning
import timm
import torch
import torchvision
from known_moment import peak_here


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = timm.create_model("resnet10t", num_classes=10)

    def training_step(self, batch):
        loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        if self.global_step == 20:
            peak_here(self)
        return loss

    def validation_step(self, batch):
        self.log("seen", float(len(batch[1])), reduce_fx="sum")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-5, momentum=0.9)


def loader(size):
    images = torchvision.datasets.FakeData(size, (3, 48, 48), transform=timm.data.create_transform(32))
    return torch.utils.data.DataLoader(images, batch_size=8, num_workers=4)


lightning.seed_everything(0, workers=True)
trainer = lightning.Trainer(
    max_epochs=4, logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False
)
trainer.fit(Classifier(), loader(64), loader(16))
print(trainer.global_step, {name: f"{value:.2f}" for name, value in trainer.callback_metrics.items()})
