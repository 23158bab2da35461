//! `lowwater pack`, and the tables that it reads and writes.

use serde_json::{Value, json};

use super::{Folder, shared_data};

const PLAIN: &str = "id,lower,upper,size\nlong,0,9,2048\nearly,0,3,1024\nlate,3,9,1024\n";
const PACKED: &str =
    "id,lower,upper,size,offset\nlong,0,9,2048,0\nearly,0,3,1024,2048\nlate,3,9,1024,2048\n";

/// Packs `table`, and returns the JSON answer and the file written, if any.
#[track_caller]
fn pack(status: i32, table: impl AsRef<[u8]>, options: &str) -> (Value, Option<String>) {
    let folder = Folder::new();
    folder.write("in.csv", table);
    let run = folder.expect(status, &format!("pack in.csv -o out.csv --json {options}"));
    let written = folder.0.path().join("out.csv").exists().then(|| folder.read("out.csv"));
    assert_eq!(written.is_some(), status == 0);
    (serde_json::from_str(&run.stdout).unwrap(), written)
}

#[test]
fn without_a_capacity_it_finds_the_least() {
    let (answer, written) = pack(0, PLAIN, "");
    assert_eq!(written.unwrap(), PACKED);
    assert_eq!([&answer["height_bytes"], &answer["load_bytes"]], [3072, 3072]);
    assert_eq!(answer["stop"], "optimal");
}

#[test]
fn every_way_of_saving_a_table_gives_the_same_packing() {
    let utf16 = format!("\u{feff}{}", PLAIN.replace(',', "\t"));
    let forms = [
        PLAIN.replace(',', ";"),
        PLAIN.replace('\n', "\r\n"),
        PLAIN.replace('\n', "\r"),
        PLAIN.replace('\n', "\n\n,,,\n \n"),
        PLAIN.replace('\n', ",,\n").replace(',', " , "),
        PLAIN.trim_end().replace("id,lower,upper,size", "Buffer ID,Begin,UPPER,\"Size\""),
        PLAIN.replace("2048", "\"2,048\"").replace("1024", "1024.0"),
        PLAIN.replace("2048", "2.048000e+03").replace(",9,", ",9E+00,"),
        PLAIN.replace("2048", "2 KiB").replace("1024", "1\u{a0}024"),
        PLAIN.replace("upper", "end").replace(",9,", ",8,").replace("0,3,", "0,2,"),
        PLAIN.replace("2048", "2.048kB").replace("1024", "\"1,024 B\""),
        format!("\u{feff}{PLAIN}"),
        format!("```csv\n{PLAIN}```\n"),
        format!("sep=;\nBuffers, by size;;;\n\n{}", PLAIN.replace(',', ";")),
        "size,upper,buffer,start\n2048,9,long,0\n1024,3,early,0\n1024,9,late,3\n".into(),
    ];
    let utf16 = utf16.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for form in forms.map(String::into_bytes).into_iter().chain([utf16]) {
        assert_eq!(pack(0, &form, "").1.unwrap(), PACKED, "{}", String::from_utf8_lossy(&form));
    }
}

#[test]
fn optional_columns_are_obeyed_and_written_back() {
    let table = "note,id,start,end,size,offset,gaps,hint,alignment\n\
        \"a, b\",host,-2,5,16,0,-2--1 2-3@0:4,-1,1\n\
        ,before,-2,-1,16,,,,\n\
        ,inside,2,3,8,,,8,8\n";
    let (answer, written) = pack(0, table, "");
    let expected = "id,lower,upper,size,alignment,hint,gaps,note,offset\n\
        host,-2,6,16,1,-1,'-2-0 2-4@0:4,\"a, b\",0\n\
        before,-2,0,16,1,-1,,,0\n\
        inside,2,4,8,8,8,,,8\n";
    assert_eq!(written.unwrap(), expected);
    assert_eq!(answer["copied_columns"], json!(["note"]));
    assert_eq!(pack(0, expected, "").1.unwrap(), expected);
}

#[test]
fn unnamed_columns_and_notes_of_several_lines_are_copied() {
    let note = "\"one, two, three, four\nand five\"";
    let (answer, written) =
        pack(0, format!(",id,lower,upper,size,,\n7,a,0,1,4,,\n,b,1,2,4,,{note}\n"), "");
    let expected =
        format!("id,lower,upper,size,column 1,column 7,offset\na,0,1,4,7,,0\nb,1,2,4,,{note},0\n");
    assert_eq!(written.unwrap(), expected);
    assert_eq!(answer["copied_columns"], json!(["column 1", "column 7"]));
}

#[test]
fn excel_on_windows_keeps_its_accents() {
    let written = pack(0, b"id,lower,upper,size\ncaf\xe9\x80,0,1,1\n", "").1.unwrap();
    assert!(written.contains("café€,"), "{written}");
}

#[test]
fn a_column_that_looks_like_a_constraint_is_obeyed_or_refused() {
    let table = |name: &str| format!("id,lower,upper,size,{name}\na,0,2,3,4\nb,0,2,3,4\n");
    assert_eq!(pack(0, table("Align"), "").0["height_bytes"], 7);
    for name in ["alignment (bytes)", "byte_align", "Offsets", "pool_name", "gap"] {
        assert!(pack(2, table(name), "").0["error"].as_str().unwrap().contains("may mean"));
    }
    assert_eq!(pack(0, table("pooling"), "").0["copied_columns"], json!(["pooling"]));
}

#[cfg(unix)]
#[test]
fn standard_output_is_added_to_and_never_replaced() {
    let folder = Folder::new();
    folder.write("in.csv", PLAIN);
    for (appends, kept) in [(true, "earlier\n"), (false, "")] {
        folder.write("log", kept);
        let log =
            std::fs::File::options().write(true).append(appends).open(folder.0.path().join("log"));
        let mut command = folder.command("pack in.csv -o /dev/stdout");
        assert!(command.stdout(log.unwrap()).status().unwrap().success());
        assert!(folder.read("log").starts_with(&format!("{kept}{PACKED}in.csv: 3 buffers")));
    }
}

#[test]
fn ids_that_look_like_formulas_stay_text() {
    let written = pack(0, "id,lower,upper,size\n=1+1,0,1,1\n@A1,1,2,1\n-7,2,3,1\n", "").1.unwrap();
    assert_eq!(written, "id,lower,upper,size,offset\n'=1+1,0,1,1,0\n'@A1,1,2,1,0\n-7,2,3,1,0\n");
    assert_eq!(pack(0, &written, "").1.unwrap(), written);
}

#[test]
fn pools_take_tied_and_free_buffers() {
    let table = "id,lower,upper,size,pool\nbig,0,2,900,\nsmall,0,2,60,\ntied,0,2,10,DRAM\n";
    let (answer, written) = pack(0, table, "--pool sram=100 --pool dram");
    let pools: Vec<_> = written.as_ref().unwrap().lines().map(|l| l.split(',').nth(4)).collect();
    assert_eq!(pools, ["pool", "dram", "sram", "dram"].map(Some));
    assert_eq!(answer["pools"][1]["height_bytes"], 910);
    assert_eq!(pack(1, table, "--pool sram=100 --pool dram=905").0["proved"], true);
    pack(2, table, "--pool dram --pool DRAM");
}

#[test]
fn a_misfit_names_the_buffers_that_prove_it() {
    let (answer, _) = pack(1, PLAIN, "--capacity 3071");
    assert_eq!([&answer["witness"][0]["id"], &answer["witness"][1]["id"]], ["long", "early"]);
    assert_eq!((&answer["witness"][1]["line"], &answer["least_bytes"]), (&json!(3), &json!(3072)));
    let (answer, _) = pack(1, "id,lower,upper,size,offset\na,0,2,8,0\nb,1,3,8,4\n", "");
    assert!(answer["error"].as_str().unwrap().contains("\"a\" and \"b\""), "{answer}");
}

#[test]
fn bad_tables_are_refused_with_their_place() {
    let row = |row: &str| format!("{PLAIN}\n{row}\nlast,0,1,1\n");
    let cases = [
        (String::new(), "no header"),
        ("a,0,1,1\n".into(), "no header"),
        ("id,lower,size\n".into(), "line 1: the header has no column upper or end"),
        ("id,lower,upper,end,size\n".into(), "line 1: columns \"upper\" and \"end\""),
        (format!("first,0,1,1\n{PLAIN}"), "line 1: this row of numbers is above the header"),
        (row("x,5,4,1"), "line 6: upper \"4\" ends before it starts at 5"),
        (row("x,5,4,1").replace('\n', "\r\n"), "line 6: upper"),
        (row("x,5,4,1").replace('\n', "\r"), "line 6: upper"),
        (row("x,0,1"), "line 6: size is empty"),
        (row("x,0,1,-1"), "line 6: size \"-1\" is negative"),
        (row("x,0,1,1.5"), "line 6: size \"1.5\" is not a whole number"),
        (row("x,0,1,1.000"), "line 6: size \"1.000\" could be a fraction"),
        (row("x,0,1,1.05E+06"), "line 6: size \"1.05E+06\" has an exponent"),
        (row("x,0,1,4e"), "line 6: size \"4e\" is not a whole number"),
        (row("x,0,1,99999999999999999999"), "is too large"),
        (row("x,0,1,9000000000000000000"), "line 6: buffer \"x\": with it, sizes"),
        (row("x,0,1,1,024"), "line 6: it has 5 cells"),
        (row("\"x,0,1,1"), "line 6: a quote opened here"),
        (row("\"x,0,1,1\n\"y,0,1,1"), "line 6: a quote opened here"),
        ("id,lower,n,upper,size\na,0,\",1,4 KiB\nb,0,\",1,1\n".into(), "line 2: a quote opened"),
        (format!("first;0;1;1\n{PLAIN}"), "line 1: this row of numbers is above the header"),
        (row("x,0,1,1.1 KiB"), "line 6: size \"1.1 KiB\" is no whole number of bytes"),
        (row("x,0,1,1.024 B"), "line 6: size \"1.024 B\" could be a fraction"),
        (row("x,0,1,1.05E+06 B"), "line 6: size \"1.05E+06 B\" has an exponent"),
        (format!("{PLAIN}Total,3,21,4096\n"), "line 5: this row sums up the others"),
        (format!("{PLAIN}b,1,2,4\nSumme,4,23,4100\n"), "line 6: this row sums up the others"),
        (row("Total,,,4096"), "line 6: lower is empty"),
        ("id,lower,upper,size,gaps\nx,0,9,4,2:5\n".into(), "line 2: gaps \"2:5\" is not a list"),
        (
            "id,lower,upper,size,pool\nx,0,9,4,sram\n".into(),
            "line 2: pool \"sram\" is not declared",
        ),
    ];
    for (table, cause) in cases {
        let (answer, _) = pack(2, table, "");
        let message = answer["error"].as_str().unwrap();
        assert!(message.starts_with("in.csv: ") && message.contains(cause), "{message}");
    }
}

#[test]
fn a_damaged_table_never_crashes_or_loses_a_row() {
    const SOUND: &str = "id,lower,upper,size,alignment,gaps,offset,hint,note\n\
        rowA,0,9,16,4,2-4@0:8 5-6,,,n\nrowB,1,5,8,1,,16,,n\nrowC,3,8,12,2,,,4,n\nrowD,4,7,5,1,,,,n\n";
    let scraps = [
        "\"",
        ",",
        ";",
        "\n",
        "\r",
        "-",
        "@",
        ":",
        "0",
        "9223372036854775807",
        "é",
        "\0",
        " ",
        ".",
    ];
    let (folder, mut packed) = (Folder::new(), 0);
    for seed in 0..300 {
        let (mut rng, mut table) = (fastrand::Rng::with_seed(seed), SOUND.to_string());
        for _ in 0..rng.usize(1..4) {
            let at = table.floor_char_boundary(rng.usize(20..table.len()));
            let end = table.floor_char_boundary(at + rng.usize(0..2));
            table.replace_range(at..end, scraps[rng.usize(0..scraps.len())]);
        }
        folder.write("in.csv", &table);
        let run = folder.command("pack in.csv --json --effort 0.01").output().unwrap();
        assert!(matches!(run.status.code(), Some(0..=2)), "{table:?}");
        let answer: Value = serde_json::from_slice(&run.stdout).unwrap();
        assert!(!answer["error"].to_string().contains("internal"), "{table:?}");
        if run.status.success() {
            let rows = table.split(['\r', '\n']).filter(|line| line.starts_with("row")).count();
            assert!(answer["buffers"].as_u64().unwrap() >= rows as u64, "{table:?}");
            packed += 1;
        }
    }
    assert!((20..280).contains(&packed), "{packed}");
}

#[test]
fn the_published_problems_fit() {
    let Some(buffers) = shared_data("buffers") else { return };
    let read = |name: String| std::fs::read(buffers.join(name)).unwrap();
    for letter in 'A'..='K' {
        pack(0, read(format!("minimalloc/{letter}.1048576.csv")), "--capacity 1MiB");
    }
    for name in ["resnet50", "G_1"] {
        let (answer, _) = pack(0, read(format!("idealloc/{name}.csv")), "");
        assert_eq!(answer["height_bytes"], answer["load_bytes"], "{name}");
    }
}
