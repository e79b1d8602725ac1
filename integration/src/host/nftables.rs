//! Our nftables chains as `nft` lists them, so that no test needs to know their names.

use super::{Host, SCRATCH};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NftChain {
    /// The family, table and name, as `nft` takes them.
    pub path: String,
    /// A base chain's `type ... hook ... priority ...; policy ...;`.
    pub hook: Option<String>,
    pub rules: Vec<NftRule>,
}

/// A rule, without the handle that changes whenever it is written.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NftRule {
    pub statements: String,
    /// `comment "..."`, or nothing.
    pub comment: String,
}

impl Host {
    /// The chains of Holdfast's own tables, sorted.
    pub fn our_chains(&self) -> Vec<NftChain> {
        let tables = self.sh("exec nft list tables");
        let ours = tables.lines().filter(|table| table.ends_with(" holdfast"));
        let mut chains = Vec::new();
        for table in ours.filter_map(|line| line.strip_prefix("table ")) {
            let listing = self.sh(&format!("exec nft list table {table}"));
            let blocks = listing.split("\n\tchain ").skip(1);
            chains.extend(blocks.map(|block| NftChain::read(table, block)));
        }
        chains.sort();
        chains
    }

    /// Runs `nft` commands as one transaction.
    #[track_caller]
    pub fn load_nftables(&self, commands: &str) {
        let file = format!("{SCRATCH}/commands.nft");
        self.write(&file, format!("{commands}\n"));
        self.sh(&format!("exec nft --file {file}"));
    }

    /// Makes the chain of that name be as given, and touches nothing else.
    #[track_caller]
    pub fn rewrite_chain(&self, chain: &NftChain) {
        let path = &chain.path;
        let mut commands = format!("flush chain {path}\n");
        if let Some(hook) = &chain.hook {
            commands += &format!("delete chain {path}\nadd chain {path} {{ {hook} }}\n");
        }
        for rule in &chain.rules {
            commands += &format!("add rule {path} {} {}\n", rule.statements, rule.comment);
        }
        self.load_nftables(&commands);
    }
}

impl NftChain {
    fn read(table: &str, block: &str) -> Self {
        let (name, body) = block.split_once(" {\n").expect("a chain's opening");
        let lines = body.lines().map(str::trim).take_while(|line| *line != "}");
        let mut lines = lines
            .filter(|line| !line.starts_with("comment "))
            .peekable();
        Self {
            path: format!("{table} {name}"),
            hook: lines
                .next_if(|line| line.starts_with("type "))
                .map(str::to_owned),
            rules: lines.map(NftRule::read).collect(),
        }
    }
}

impl NftRule {
    fn read(line: &str) -> Self {
        let (statements, comment) = line.split_at(line.find(" comment \"").unwrap_or(line.len()));
        Self {
            statements: statements.to_owned(),
            comment: comment.trim_start().to_owned(),
        }
    }
}
