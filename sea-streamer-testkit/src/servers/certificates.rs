use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

/// A new authority, and certificates that it has signed, as PEM files.
///
/// They are `ca.crt`; `server.crt`, for 127.0.0.1 alone; `elsewhere.crt`, for `elsewhere.test`; and
/// `client.crt`. Each but the first has a `.key`, and a `.pem` with both key and certificate.
#[derive(Debug)]
pub struct Certificates(TempDir);

impl Certificates {
    /// Makes them.
    pub fn generate() -> Self {
        let certificates = Self(TempDir::new().expect("a directory"));
        let write = |name: String, pem: &str| {
            std::fs::write(certificates.path(&name), pem).expect("a file")
        };
        let subject = |name: &str, hosts: Vec<String>| {
            let mut parameters = CertificateParams::new(hosts).expect("host names");
            parameters.distinguished_name.push(DnType::CommonName, name);
            (parameters, KeyPair::generate().expect("a key"))
        };
        let (mut parameters, key) = subject(&crate::unique_name("authority"), Vec::new());
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(parameters, key).expect("an authority");
        write("ca.crt".into(), &authority.pem());
        for (name, host) in
            [("server", "127.0.0.1"), ("elsewhere", "elsewhere.test"), ("client", "client.test")]
        {
            let (parameters, key) = subject(name, vec![host.into()]);
            let certificate = parameters.signed_by(&key, &authority).expect("a certificate").pem();
            write(format!("{name}.crt"), &certificate);
            write(format!("{name}.key"), &key.serialize_pem());
            write(format!("{name}.pem"), &(key.serialize_pem() + &certificate));
        }
        certificates
    }

    /// The path of the file with this name.
    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }
}
