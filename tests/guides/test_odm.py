def test_the_guide_to_beanie_and_mongoengine(guide):
    reader = guide("odm")
    assert "the till holds 1990" in reader.run("with_beanie.py")
    assert "the losses are 500" in reader.run("with_mongoengine.py")
    reader.finish()
