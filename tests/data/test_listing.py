import pytest
from image_sets import make_files

from visgraft.core.errors import DataError
from visgraft.data.images.listing import find_images, list_images


def test_folders_are_searched_in_order_and_litter_is_ignored(tmp_path):
    images = ["a/deep/1.JPG", "a/no extension", "a/wrong.dat", "b.png"]
    litter = [".hidden.png", "a/._1.jpg", "__MACOSX/a/1.jpg", "a/Thumbs.db", "@eaDir/1.jpg", ".git/1.png", "b.png.bak"]
    make_files(tmp_path, *reversed(images), *litter)
    (tmp_path / "notes.txt").write_text("BMW photos from the show")
    assert list_images(tmp_path) == (images, ["notes.txt"])
    given = [tmp_path / ".hidden.png", str(tmp_path)]
    assert list(find_images(given)) == [tmp_path / name for name in (".hidden.png", *images)]


def test_links_are_followed_but_not_in_circles(tmp_path):
    make_files(tmp_path, "store/1.png", "set/a/2.png")
    (tmp_path / "set/b").symlink_to(tmp_path / "store")
    (tmp_path / "set/a/again").symlink_to(tmp_path / "set")
    (tmp_path / "set/a/broken.png").symlink_to(tmp_path / "nowhere")
    assert list_images(tmp_path / "set")[0] == ["a/2.png", "a/broken.png", "b/1.png"]


def test_a_missing_path_raises_before_any_work_and_an_empty_folder_raises(tmp_path):
    with pytest.raises(DataError, match="nowhere does not exist"):
        find_images([tmp_path, tmp_path / "nowhere"])
    with pytest.raises(DataError, match="holds no images"):
        list(find_images(tmp_path))
