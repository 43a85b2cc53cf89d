"""The released table of limits. Each is now declared with its setting."""

from nc_extension.config.flags import FLAGS

LIMITS = {name: item.metadata["most"] for name, item in FLAGS.items() if item.metadata["most"]}
