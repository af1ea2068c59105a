"""The built-in scenes are drawn as they are described."""

from purestep.data.scenes import scenes


def test_a_scenes_ground_truth_matches_its_picture():
    for scene in (scenes.make_scene("val", index) for index in range(30)):
        picture = scenes.draw(scene)
        for thing in scene.things:
            x0, y0, x1, y1 = thing.box
            assert picture.getpixel(((x0 + x1) // 2, (y0 + y1) // 2)) == scenes.COLOURS[thing.colour]
        assert len(set(scenes.describe(scene))) == 5
