from xml.etree import ElementTree

from odeformer.diagnostics.plots import save_figure
from odeformer.tasks.common.confusion import confusion_figure


def test_an_svg_is_xml_whatever_its_texts_hold(tmp_path):
    figure = confusion_figure([[1, 0], [0, 1]], ["a\x1b[2J", "--><b>\0"])
    figure.suptitle("\x08 and \uffff")
    save_figure(figure, tmp_path / "a.svg")
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")
