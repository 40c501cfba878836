"""Ask Vulkan whether it can run VGF. Finding out from a failed load would blame the model."""

import ctypes
import functools
import os
import struct
from typing import Literal

_EXTENSION = b"VK_ARM_data_graph\0"
_EXTENSION_BYTES = 260  # sizeof(VkExtensionProperties)
_DEVICE_TYPE_OFFSET = 16  # offsetof(VkPhysicalDeviceProperties, deviceType)
_CPU = 4  # VK_PHYSICAL_DEVICE_TYPE_CPU


@functools.cache
def ml_driver() -> Literal["hardware", "software"] | None:
    """What provides the ML extensions on the first device, which is the one the backend takes."""
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return None
    # A VkInstanceCreateInfo with only its type set. Layers come from VK_INSTANCE_LAYERS.
    request = ctypes.create_string_buffer(struct.pack("i", 1), 64)
    instance, device = ctypes.c_void_p(), ctypes.c_void_p()
    if vulkan.vkCreateInstance(request, None, ctypes.byref(instance)) != 0:
        return None
    try:
        count = ctypes.c_uint32(1)
        vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), ctypes.byref(device))
        if not device:
            return None
        count = ctypes.c_uint32(1024)
        extensions = ctypes.create_string_buffer(count.value * _EXTENSION_BYTES)
        vulkan.vkEnumerateDeviceExtensionProperties(device, None, ctypes.byref(count), extensions)
        if _EXTENSION not in extensions.raw:
            return None
        properties = ctypes.create_string_buffer(4096)
        vulkan.vkGetPhysicalDeviceProperties(device, properties)
        (kind,) = struct.unpack_from("i", properties, _DEVICE_TYPE_OFFSET)
        emulated = kind == _CPU or "Emulation" in os.environ.get("VK_INSTANCE_LAYERS", "")
        return "software" if emulated else "hardware"
    finally:
        vulkan.vkDestroyInstance(instance, None)
