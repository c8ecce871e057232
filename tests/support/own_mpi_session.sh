#!/bin/sh
# usage: own_mpi_session.sh COMMAND [ARGUMENT...]
#
# Runs COMMAND with a folder of its own for Open MPI's session files. By default all jobs of a user share one, and an
# mpirun fails if another creates or removes it at the wrong moment.
OMPI_MCA_orte_tmpdir_base=$(mktemp -d) || exit
export OMPI_MCA_orte_tmpdir_base
trap 'rm -rf "$OMPI_MCA_orte_tmpdir_base"' EXIT
"$@"
