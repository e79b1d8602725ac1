//! The page of promises cannot outlive the tests that it cites.

use std::fs;
use std::path::Path;

use holdfast_integration::tools::workspace;

fn source_under(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|e| source_under(&e.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path).unwrap_or_default(),
    }
}

#[test]
fn every_test_that_the_promises_cite_exists() {
    let page = fs::read_to_string(workspace().join("docs/promises.md")).unwrap();
    let tests = source_under(&workspace().join("integration/tests"));
    let is_test_name = |code: &&str| {
        code.matches('_').count() >= 3 && !code.contains(|c: char| c == ' ' || c.is_uppercase())
    };
    let cited: Vec<_> = page.split('`').filter(is_test_name).collect();
    assert!(!cited.is_empty());
    for name in cited {
        assert!(
            tests.contains(&format!("fn {name}(")),
            "no test is named {name}"
        );
    }
}
