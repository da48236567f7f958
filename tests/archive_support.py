"""Folders packed as users pack them."""

import io
import tarfile
import zipfile

PACKINGS = ("zip", "stored.zip", "tar")


def pack(folder, packing, top="packed"):
    """`folder` as an archive beside it, under the lone folder `top`."""
    path = folder.parent / f"{folder.name}.{packing}"
    if packing == "tar":
        with tarfile.open(path, "w") as archive:
            archive.add(folder, top or ".")
        return path
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED if packing == "zip" else zipfile.ZIP_STORED) as archive:
        for file in [folder] * bool(top) + sorted(folder.rglob("*")):
            archive.write(file, f"{top}/{file.relative_to(folder)}")
    return path


def write_tar(path, members):
    """`members` maps names to bytes or text."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            content = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def write_zip(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path
