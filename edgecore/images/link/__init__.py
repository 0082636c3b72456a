"""The device's end of images over the link. Without `--images-over-link`, the daemon loads only `folder` and `records`.

images          `LinkImages`, which the rest of edgecore calls
pull            one pull, from the name to the hand-over
cloud, retries  one request to cloudcore; when to ask again
verification    the checks of an image's documents
inventory       what the device has, and whether its disks can take more
hand_over       the last step, into a `destination`: containerd or the embedded store
builder         a payload, or a blob that the device holds, becomes a base, off the event loop
store           the bases and the records, and what is dropped when; `payloads` has what is still arriving
base_file, rebuild  the format of a base; a recipe's tar
"""
