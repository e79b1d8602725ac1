pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Kernel(#[from] kernel::Error),
    #[error(
        "{0}; the kernel may lack a netfilter module: see the requirements, or set \
         backend to the other of iptables and nftables in /etc/holdfast/config.toml"
    )]
    Unsupported(kernel::Error),
    #[error("tracing needs Linux 5.12 with nf_tables: {0}")]
    NoTracing(kernel::Error),
    #[error("this kernel has no nf_tables, which {0} needs")]
    NoNftables(&'static str),
    #[error(
        "externalSetMarkChain names {0:?}, which the nat table of {1} does not have: make that \
         chain first"
    )]
    NoMarkChain(String, String),
    #[error(
        "cannot guard localhost on the link {0:?}: a saved ruleset with '\"' in a link's name does \
         not load again; rename the link, or set portmap's snat to false"
    )]
    QuoteInLinkName(String),
    #[error("cannot run {0}: install it, or put it on PATH")]
    NoProgram(String),
    #[error("{program} failed: {message}")]
    Program { program: String, message: String },
    #[error("cannot {action} in firewalld: {cause}")]
    Firewalld {
        action: String,
        cause: std::io::Error,
    },
}

impl Error {
    pub fn timed_out(&self) -> bool {
        match self {
            Self::Kernel(error) => error.timed_out(),
            Self::Firewalld { cause, .. } => cause.kind() == std::io::ErrorKind::TimedOut,
            _ => false,
        }
    }

    /// Whether a program is missing or has failed, as opposed to our own failure to run it.
    pub fn is_a_programs(&self) -> bool {
        matches!(self, Self::NoProgram(_) | Self::Program { .. })
    }

    /// Whether another writer may have changed the rules under a plan, so that a new plan could
    /// work.
    pub fn may_be_a_race(&self) -> bool {
        match self {
            Self::Unsupported(_) | Self::Program { .. } => true,
            Self::Kernel(error) => error.is(&[libc::EEXIST, libc::EBUSY]),
            _ => false,
        }
    }
}
