import io
import tarfile
import zlib

import numpy as np

from mmprep import storage
from mmprep.format.records import ArrayMember, write_members


def test_members_are_the_bytes_that_tarfile_and_numpy_write(tmp_path):
    arrays = {"a.npy": np.arange(3, dtype="<i4"), "b" * 80 + ".npy": np.ones((700, 3), np.uint8)}
    with storage.Writer(str(tmp_path / "a.tar")) as out:
        write_members(
            out, "000001", [ArrayMember.of(name, array) for name, array in arrays.items()]
        )
    with tarfile.open(
        fileobj=(expected := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT
    ) as tar:
        for name, array in arrays.items():
            np.save(member := io.BytesIO(), array)
            info = tarfile.TarInfo(f"000001.{name}")
            info.size = member.tell()
            tar.addfile(info, io.BytesIO(member.getvalue()))
        whole = expected.getvalue()
    assert (tmp_path / "a.tar").read_bytes() == whole
    assert (out.size, out.crc32) == (len(whole), zlib.crc32(whole))
