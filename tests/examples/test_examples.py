"""The examples' file readers, and a short run of each example."""

import io
import pydoc_data.topics
import re

import audio
import distil
import numpy as np
import pytest
import soundfile
import stream_speech
from cloud_files import read_cloud
from common import InputError
from helpers import LOOPBACK, ROOT, run_python
from plyfile import PlyData, PlyElement
from text_files import read_labelled_text

RECORDS = [("pos", "café, très bon"), ("neg", 'two\nlines; "quoted"'), ("pos", "ok")]
CSV = 'label,text\npos,"café, très bon"\nneg,"two\nlines; ""quoted"""\npos,ok\n'


def saved(tmp_path, data, name="file.csv"):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return tmp_path / name


def separated(separator):
    return re.sub(r"^(\w+),", rf"\1{separator}", CSV, flags=re.MULTILINE)


@pytest.mark.parametrize(
    "data",
    [
        *map(separated, ",;\t|"),
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace("text", "text_a", 1),
        CSV.replace("\n", "\r"),
        "Reviews, 2026\n\n" + CSV.replace("label,text", " Label , TEXT ") + ",\n\n",
        "sep=;\n" + separated(";"),
        CSV + "\ufeffLABEL,TEXT\n",
        CSV.replace("pos,ok", "Pos.,ok").replace("très ", "très\xa0").replace('bon"', 'bon" '),
        'Review,id,Class\n"café, très bon",1,pos\n"two\nlines; ""quoted""",2,neg\nok,3,pos',
    ],
)
def test_text_files_as_people_save_them(tmp_path, data):
    assert read_labelled_text(saved(tmp_path, data)) == RECORDS


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_another_encoding_is_asked_for_and_never_guessed(tmp_path, encoding):
    path = saved(tmp_path, CSV.encode(encoding))
    with pytest.raises(InputError, match="pass its --encoding"):
        read_labelled_text(path)
    assert read_labelled_text(path, encoding) == RECORDS


def test_columns_by_number_or_by_any_name(tmp_path):
    rows, expected = "1,好,a\n2,差,b\n3,好,c\n", [("好", "a"), ("差", "b"), ("好", "c")]
    assert read_labelled_text(saved(tmp_path, rows), "utf-8", "2", "3") == expected
    path = saved(tmp_path, "id,情感（正负）,text\n" + rows)
    assert (
        read_labelled_text(path, "utf-8", "情感（正负）")
        == read_labelled_text(path, "utf-8", "2", "3", "yes")
        == expected
    )
    with pytest.raises(InputError, match="--header"):
        read_labelled_text(path, "utf-8", "2", "3")


def test_quotation_marks_that_would_swallow_rows_of_a_tsv(tmp_path):
    path = saved(tmp_path, 'label\ttext\na\tone\nb\t"two\na\tthree\nb\tfour\na\tfive"\nb\tsix\n')
    with pytest.raises(InputError, match=r"line 3 .* --quotes"):
        read_labelled_text(path)
    assert len(read_labelled_text(path, quotes="no")) == 6 and len(read_labelled_text(path, quotes="yes")) == 3


def test_cells_that_apostrophes_enclose(tmp_path):
    path = saved(tmp_path, "Web;'Eins; zwei'\nWeb;\"Drei\" geht\nSport;'Wie geht''s'\nSport;Vier\n")
    expected = [("web", "Eins; zwei"), ("web", '"Drei" geht'), ("sport", "Wie geht's"), ("sport", "Vier")]
    assert read_labelled_text(path, quote_char="'") == expected
    for quote_char in ('"', "", ";"):
        with pytest.raises(InputError, match="--quote-char"):
            read_labelled_text(path, quote_char=quote_char)


def test_text_files_without_a_header_or_quoting_or_in_another_code_page(tmp_path):
    assert read_labelled_text(saved(tmp_path, '"a" b\tx\nc\tx\nd\ty\ne\ty\n')) == [
        ("x", '"a" b'),
        ("x", "c"),
        ("y", "d"),
        ("y", "e"),
    ]
    chinese = saved(tmp_path, "类别,内容\n好,非常好吃的饭菜\n".encode("gbk"))
    assert read_labelled_text(chinese, "gbk", "类别", "内容") == [("好", "非常好吃的饭菜")]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "empty"),
        (b"PK\x03\x04\x14\x00\x08\x00\xb5\x55", "spreadsheet"),
        ("label,text\n好,非常好吃的饭菜\n".encode("gbk"), "--encoding"),
        ("label,text\n好,a\n差,b\n".encode("gbk"), "--encoding"),
        ("label,text\na,\n", "no row has any text"),
        ("label,text\na,b,c\n", "line 2 has 3 cells"),
        ("label,text\n,b\n", "line 2 has no label"),
        ('label,text\na,"b\nc,d\n', "line 2 has a quotation mark"),
        ("class,topic,text\na,b,c\n", "several label columns"),
        ("a,b;c\na,d;e\n", "both commas and semicolons"),
        ("a,b\nc,d\n", "unclear which column"),
        ("kind,words\na,b\na,c\na,d\n", "line 1, .* may be a header"),
    ],
)
def test_ambiguous_text_files_say_why(tmp_path, data, cause):
    with pytest.raises(InputError, match=cause):
        read_labelled_text(saved(tmp_path, data))


def cloud_files():
    points = np.random.default_rng(0).random((400, 4), np.float32)
    fields = np.rec.fromarrays([*points.T, (points[:, 2] > 0.5).astype("i4")], names="x,y,z,intensity,label")
    files = {name: io.BytesIO() for name in ("a.npy", "binary.ply", "text.PLY")}
    np.save(files["a.npy"], points)
    for name in ("binary.ply", "text.PLY"):
        PlyData([PlyElement.describe(fields, "vertex")], text="text" in name).write(files[name])
    return points, {"a.bin": points.tobytes()} | {name: file.getvalue() for name, file in files.items()}


@pytest.mark.parametrize("name", cloud_files()[1])
def test_cloud_files_whole_and_truncated(tmp_path, name):
    points, files = cloud_files()
    columns, labels, _ = read_cloud(saved(tmp_path, files[name], name), bin_columns=4)
    np.testing.assert_allclose(columns, points)
    assert (labels is not None) == ("ply" in name.lower())
    with pytest.raises(InputError, match="truncated"):
        read_cloud(saved(tmp_path, files[name][:-201], name))
    with pytest.raises(InputError, match=r"unknown type '\.las'"):
        read_cloud(saved(tmp_path, files[name], "a.las"))


@pytest.mark.parametrize("columns", [4, 5, 6])
def test_a_bin_files_columns_are_asked_for_unless_its_name_or_size_settles_them(tmp_path, columns):
    points = np.random.default_rng(0).random((120, columns), np.float32)
    with pytest.raises(InputError, match="--columns"):
        read_cloud(saved(tmp_path, points.tobytes(), "a.bin"))
    assert read_cloud(tmp_path / "a.bin", bin_columns=columns).columns.shape == (120, columns)
    if columns == 5:
        assert read_cloud(saved(tmp_path, points.tobytes(), "a.pcd.bin")).columns.shape == (120, 5)
    if columns == 4:
        assert read_cloud(saved(tmp_path, points[:101].tobytes(), "a.bin")).columns.shape == (101, 4)


@pytest.mark.parametrize("name", ["binary.ply", "text.PLY"])
def test_a_ply_with_a_comment_in_utf8_and_labels_under_another_name(tmp_path, name):
    points, files = cloud_files()
    data = files[name].replace(b" label", b" sem_class").replace(b"element", "comment 点云 é\nelement".encode(), 1)
    with pytest.raises(InputError, match=r"\['sem_class'\]: pass --label-field"):
        read_cloud(path := saved(tmp_path, data, name))
    assert (read_cloud(path, label_field="sem_class").labels == (points[:, 2] > 0.5)).all()
    assert read_cloud(path, label_field="none").labels is None


def test_a_wav_file_cut_in_half_is_refused_and_a_streamed_one_is_not(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.sin(np.arange(8000)), 8000)
    whole = (tmp_path / "a.wav").read_bytes()
    with pytest.raises(InputError, match="truncated"):
        audio.read_wav(saved(tmp_path, whole[:8000], "b.wav"))
    assert len(audio.read_wav(saved(tmp_path, whole[:40] + b"\xff" * 4 + whole[44:], "c.wav"))) == 8000


@pytest.mark.parametrize(
    ("rate", "subtype", "channels"),
    [(8000, "PCM_U8", 1), (16000, "PCM_16", 2), (44100, "PCM_24", 2), (48000, "FLOAT", 6), (22050, "ULAW", 1)],
)
def test_wav_files_of_any_rate_width_and_channel_count(tmp_path, rate, subtype, channels):
    def tone(at):
        return np.sin(2 * np.pi * 440 * np.arange(at) / at) * np.hanning(at)

    soundfile.write(tmp_path / "a.wav", np.tile(0.8 * tone(rate)[:, None], channels), rate, subtype)
    np.testing.assert_allclose(audio.read_wav(tmp_path / "a.wav"), tone(audio.RATE), atol=0.04)
    with pytest.raises(InputError, match="not a readable WAV"):
        audio.read_wav(saved(tmp_path, "hello", "b.wav"))


def test_served_speech_equals_offline_decoding(tmp_path):
    samples, model = (
        np.random.default_rng(0).standard_normal(9001) * np.sin(np.arange(9001) / 300),
        stream_speech.Recogniser(3),
    )
    stream_speech.fit("", model, [stream_speech.Clip(None, audio.to_frames(samples), "a b")] * 2, 1)
    for stage in model.stages:
        stage.conv.bias.set_value(np.linspace(-1, 1, stream_speech.WIDTH, dtype="float32"))
    recordings = [samples, samples[500:1500], samples[3000:]]
    *_, served = stream_speech.serve(model, recordings, tmp_path / "step")
    assert served == [model.decode(audio.to_frames(recording)) for recording in recordings] and all(served)


def example(name, *arguments, cwd):
    return run_python(ROOT / "examples" / name, *arguments, cwd=cwd).stdout


def scores(output):
    return [float(score) for score in re.findall(r"([\d.]+)%", output)]


@pytest.mark.slow
def test_demo(tmp_path):
    done = run_python(ROOT / "examples" / "demo.py", cwd=tmp_path)
    found = scores(done.stdout)
    assert "Warning" not in done.stderr
    assert len(found) == 6 and min(found[::2]) > 85 and max(found[1::2]) < 15


@pytest.mark.slow
def test_distil(tmp_path):
    """On the reference manual that comes with Python."""
    text = saved(tmp_path, "".join(pydoc_data.topics.topics.values()))
    table = example("distil.py", text, "--steps", 100, cwd=tmp_path).splitlines()[-4:]
    teacher, alone, *taught = (float(line.split()[-1]) for line in table)
    assert teacher < min(taught) <= max(taught) < alone
    again = example("distil.py", text, "--steps", 100, "--taught-by", "output/distil.npz", cwd=tmp_path)
    assert again.splitlines()[-1] == table[-1] and "teacher" not in again


def test_distil_refuses_a_stored_teacher_that_is_damaged_or_foreign(tmp_path):
    passages, path = np.arange(99).reshape(3, 33), tmp_path / "teacher"
    distil.store(distil.LanguageModel(4, 1), passages, 5, path)
    assert distil.read_stored(path, passages).ids.shape == (3, 32, 5)
    with pytest.raises(InputError, match="another text"):
        distil.read_stored(path, passages + 1)
    for data in (path.read_bytes()[:-30], b"", b"text"):
        with pytest.raises(InputError, match="damaged"):
            distil.read_stored(saved(tmp_path, data), passages)


def test_distil_reads_the_same_words_however_they_are_encoded():
    plain = " ".join(f"café {n}" for n in range(700))
    other = plain.replace("é", "e\u0301", 300).replace(" ", "\xa0", 300)
    np.testing.assert_array_equal(distil.as_passages(other), distil.as_passages(plain))


@pytest.mark.slow
def test_classify_text(tmp_path):
    rows = "".join(
        f"{label},thing {row} is {word}\n" for row in range(30) for label, word in (("a", "fine"), ("b", "bad"))
    )
    assert scores(example("classify_text.py", saved(tmp_path, rows), cwd=tmp_path))[1:] == [100] * 3


@pytest.mark.slow
def test_segment_cloud(tmp_path):
    ply = PlyData.read(io.BytesIO(cloud_files()[1]["binary.ply"]))
    ply["vertex"].data["intensity"][[3, 7]] = np.nan
    ply.write(tmp_path / "a.ply")
    found = scores(example("segment_cloud.py", tmp_path / "a.ply", "--steps", 80, cwd=tmp_path))
    predicted = np.load(tmp_path / "output" / "segment_cloud.npy")
    assert found[4] > found[0] + 20 and np.flatnonzero(predicted < 0).tolist() == [3, 7]
    assert (predicted == ply["vertex"]["label"]).mean() > 0.75


@pytest.mark.slow
def test_only_the_point_branch_tells_points_in_one_voxel_apart(tmp_path):
    points = np.random.default_rng(0).random((3000, 4), np.float32)
    np.save(tmp_path / "a.npy", points)
    np.save(tmp_path / "labels.npy", (points[:, 3] > 0.5).astype("int64"))
    options = ["a.npy", "--labels", "labels.npy", "--voxel-size", 0.25, "--steps", 80]
    with_points, voxels_only = (
        scores(example("segment_cloud.py", *options, *more, cwd=tmp_path))[4] for more in ([], ["--voxels-only"])
    )
    assert with_points > 85 and voxels_only < 65


@pytest.mark.slow
def test_recommend_stops_and_goes_on_with_other_ranks(tmp_path):
    def launched(ranks, *options):
        launch = ("-m", "paddle.distributed.launch", "--nproc_per_node", ranks, "--log_dir", ranks)
        run_python(*launch, script, *options, cwd=tmp_path, timeout=200, **LOOPBACK)
        return (tmp_path / str(ranks) / "workerlog.0").read_text()

    script = ROOT / "examples" / "recommend.py"
    alone, *served = scores(run_python(script, cwd=tmp_path).stdout)
    assert len(served) == 3 and min(served) > alone + 1 and np.ptp(served) < 0.5
    stopped = launched(2, "--stop-at", 130)
    assert "holds [336, " in stopped and not scores(stopped)
    resumed = launched(3, "--resume", "output/recommend_step_130")
    assert "holds [224, " in resumed and "step 25/" in resumed and abs(scores(resumed)[1] - served[0]) < 0.5
    assert "shards.json is missing" in run_python(script, "--resume", "log", cwd=tmp_path, succeeds=False).stderr
