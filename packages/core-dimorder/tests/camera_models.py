"""Models that start from a camera's frame, in many spellings, for every package's tests."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
LUMA = torch.tensor([0.299, 0.587, 0.114])


class Camera(nn.Module):
    """`head(network(front(frame)))`."""

    def __init__(self, front, network, head=lambda x: x):
        super().__init__()
        self.front, self.network, self.head = front, network, head
        self.eval()

    def forward(self, frame):
        return self.head(self.network(self.front(frame)))


class Sensor(Camera):
    def forward(self, *planes):
        return self.head(self.network(self.front(*planes)))


def frame(*shape):
    return torch.randint(256, shape or (1, 24, 32, 3), dtype=torch.uint8)


def network(channels=3, stride=2, padding=1):
    return nn.Sequential(
        *(nn.Conv2d(channels, 8, 3, stride, padding), nn.ReLU(inplace=True)),
        *(nn.Conv2d(8, 8, 3, 2, 1, groups=8), nn.ReLU(), nn.Conv2d(8, 4, 1)),
    )


def unit(x):
    return x.permute(0, 3, 1, 2).float() / 255


def normal(x):
    return (x - MEAN.view(3, 1, 1)) / STD.view(3, 1, 1)


def by_assignment(x):
    x = unit(x)
    for channel in range(3):
        x[:, channel] -= 0.4 + channel / 10
    return x


def by_channels(x):
    planes = unit(x).unbind(1)
    return torch.stack([(planes[c] - MEAN[c]) / STD[c] for c in (2, 1, 0)], 1)


def focus(x):
    x = unit(x)
    return torch.cat([x[..., r::2, c::2] for c in (0, 1) for r in (0, 1)], 1)


def resized(x):
    return F.interpolate(x, (20, 26), mode="bilinear")


RGB, RGBA = (1, 24, 32, 3), (2, 24, 32, 4)
#: Each front end, and the shape of its frame.
FRONTS = {
    "scale": (unit, RGB),
    "flat": (lambda x: unit(x.view(RGB)), (24 * 32 * 3,)),
    "reciprocal": (lambda x: x.to(torch.float32).mul(1 / 255).permute(0, 3, 1, 2), RGB),
    "symmetric": (lambda x: x.movedim(3, 1) / 127.5 - 1, RGB),
    "bgr": (lambda x: normal(unit(x).flip(1)), RGB),
    "in place": (lambda x: x.float().div_(255).sub_(MEAN).div_(STD).permute(0, 3, 1, 2), RGB),
    "assignment": (by_assignment, RGB),
    "index": (lambda x: unit(x[..., [2, 1, 0]]).contiguous(), RGB),
    "alpha": (lambda x: normal(unit(x[..., :3])), RGBA),
    "hwc": (lambda x: normal(x.permute(2, 0, 1).unsqueeze(0).float() / 255), RGB[1:]),
    "chw": (lambda x: x[None] / 255, (3, 24, 32)),
    "monochrome": (lambda x: (x / 255).expand(1, 3, -1, -1), (24, 32)),
    "stack": (by_channels, RGB),
    "grey by sum": (lambda x: (unit(x) * LUMA.view(3, 1, 1)).sum(1, keepdim=True), RGB),
    "grey by mean": (lambda x: unit(x).mean(1, keepdim=True) - 0.5, RGB),
    "grey by matmul": (lambda x: (x.float() @ LUMA / 255).unsqueeze(1), RGB),
    "mirror": (lambda x: unit(x.flip(2)), RGB),
    "quarter turn": (lambda x: normal(unit(x)).rot90(1, (2, 3)), RGB),
    "transpose and flip": (lambda x: unit(x).transpose(2, 3).flip(3)[..., 2:22], RGB),
    "crop": (lambda x: unit(x)[..., 3:][:, :, 2:-2], RGB),
    "stride": (lambda x: unit(x)[..., 1::2, ::3], RGB),
    "nearest": (lambda x: F.interpolate(unit(x), scale_factor=0.5), RGB),
    "focus": (focus, RGB),
    "unshuffle": (lambda x: F.pixel_unshuffle(normal(unit(x)), 2), RGB),
    "resize and crop": (lambda x: normal(resized(unit(x))[..., 2:18, 4:20]), RGB),
    "letterbox": (lambda x: normal(F.pad(resized(unit(x)), (0, 0, 3, 3), value=0.447)), RGB),
    "pad after the mean": (lambda x: F.pad(normal(unit(x)), (0, 1, 0, 1)), RGB),
}


def yuv_to_rgb(y, u, v):
    y, u, v = 1.164 * (y.float() - 16), u.float() - 128, v.float() - 128
    return torch.stack([y + 1.596 * v, y - 0.392 * u - 0.813 * v, y + 2.017 * u], 1).clamp(0, 255)


def doubled(x):
    return x.repeat_interleave(2, -2).repeat_interleave(2, -1)


def nv12(luma, chroma, **resize):
    u, v = F.interpolate(chroma.movedim(3, 1).float(), scale_factor=2.0, **resize).unbind(1)
    return normal(yuv_to_rgb(luma, u, v) / 255)


def nv21_buffer(x):
    height = len(x) * 2 // 3
    v, u = (doubled(x[None, height:, start::2]) for start in (0, 1))
    return resized(yuv_to_rgb(x[None, :height], u, v).flip(1) / 255)


def i420_buffer(x):
    luma, u, v = x.split([24 * 32, 12 * 16, 12 * 16])
    u, v = (c.view(12, 1, 16, 1).expand(-1, 2, -1, 2).reshape(1, 24, 32) for c in (u, v))
    return yuv_to_rgb(luma.view(1, 24, 32), u, v) / 255


YUV = torch.tensor([[1, 0, 1.402], [1, -0.344, -0.714], [1, 1.772, 0]])


def yuyv(x):
    u, v = (x[..., start::2, 1].repeat_interleave(2, -1).int() - 128 for start in (0, 1))
    pixels = torch.stack([x[..., 0].float(), u.float(), v.float()], -1)
    return (pixels @ YUV.T).clip(0, 255).permute(0, 3, 1, 2) / 255


def by_a_matrix(luma, u, v):
    yuv = torch.zeros(1, 3, 24, 32)
    for channel, plane in enumerate([luma, doubled(u), doubled(v)]):
        yuv[:, channel] = plane.float() - (128 if channel else 0)
    return F.conv2d(yuv, YUV[..., None, None]).div_(255).clamp_(0, 1)


def bayer(x):
    x = (x.float() - 16) / 239
    green = (x[:, ::2, 1::2] + x[:, 1::2, ::2]) / 2
    colours = x[:, ::2, ::2] * 1.9, green, x[:, 1::2, 1::2] * 1.6
    return torch.stack([each.clamp(0, 1) for each in colours], 1)


LUMA_SHAPE, CHROMA_SHAPE = (1, 24, 32), (1, 12, 16)
#: Front ends on a sensor's own format, and the shapes of their planes.
RAW = {
    "nv12": (nv12, LUMA_SHAPE, (*CHROMA_SHAPE, 2)),
    "a batch of nv12": (nv12, (2, 24, 32), (2, 12, 16, 2)),
    "smooth chroma": (partial(nv12, mode="bilinear"), LUMA_SHAPE, (*CHROMA_SHAPE, 2)),
    "nv21 in one buffer": (nv21_buffer, (36, 32)),
    "i420": (
        lambda y, u, v: yuv_to_rgb(y, doubled(u), doubled(v)) / 127.5 - 1,
        *(LUMA_SHAPE, CHROMA_SHAPE, CHROMA_SHAPE),
    ),
    "i420 in one buffer": (i420_buffer, (36 * 32,)),
    "i420 by a matrix": (by_a_matrix, LUMA_SHAPE, CHROMA_SHAPE, CHROMA_SHAPE),
    "yuyv": (yuyv, (1, 24, 32, 2)),
    "bayer": (bayer, (1, 48, 64)),
}


def camera(name, **options):
    """The model that has this front end, and its inputs."""
    front, *shapes = (FRONTS | RAW)[name]
    planes = tuple(frame(*shape) for shape in shapes)
    kind = Sensor if name in RAW else Camera
    return kind(front, network(front(*planes).shape[1], **options)), planes


class Detector(nn.Module):
    """Boxes in pixels, and scores beside them."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 12, 1)

    def forward(self, x):
        boxes, classes = self.conv(x).flatten(2).split((4, 8), 1)
        return torch.cat([boxes * 100, classes.sigmoid()], 1).permute(0, 2, 1)
