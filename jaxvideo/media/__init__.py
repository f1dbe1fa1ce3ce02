"""Video, sound and image files, in and out."""

from jaxvideo.media.read import Clip, ClipInfo, HeldClip, probe_clip, read_clip, read_image, read_windows
from jaxvideo.media.sound import Sound, read_sound_windows
from jaxvideo.media.stills import fit_image
from jaxvideo.media.write import (
    check_image_path,
    check_video_path,
    check_video_size,
    is_our_image,
    video_comment,
    write_image,
    write_video,
)

__all__ = [
    "Clip",
    "ClipInfo",
    "HeldClip",
    "Sound",
    "check_image_path",
    "check_video_path",
    "check_video_size",
    "fit_image",
    "is_our_image",
    "probe_clip",
    "read_clip",
    "read_image",
    "read_sound_windows",
    "read_windows",
    "video_comment",
    "write_image",
    "write_video",
]
